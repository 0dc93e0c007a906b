import mmap
import os

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from hybrid_grpo_kernels import token_logprobs
from hybrid_grpo_kernels.chunk_triton import logits_grad_kernel, partials_kernel
from hybrid_grpo_kernels.launch import launch
from tests.kernels.reference import inputs

NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which `mmap` names only from Python 3.13


@triton.jit
def failing_kernel(values):
    tl.static_assert(False, "meant to fail")


def triton_state():
    builtins = tl.load, tl.exp, tl.reduce, tl.core.reduce, tl.range, tl.math.exp, tl.tensor.__add__
    return *builtins, triton.JITFunction.__call__, triton.knobs.runtime.interpret, dict(os.environ)


def test_interpreting_leaves_triton_as_it_was_even_after_an_error():
    assert isinstance(tl.sum, triton.JITFunction), "TRITON_INTERPRET must be unset for this test"
    before = triton_state()
    token_logprobs(*inputs(), backend="triton")
    assert triton_state() == before
    with pytest.raises(InterpreterError, match="meant to fail"):
        launch(failing_kernel, (1,), torch.zeros(1))
    assert triton_state() == before
    assert tl.core.is_builtin(tl.load) and tl.core.is_builtin(tl.core.reduce)


def test_rows_that_start_past_2_to_the_31_are_addressed_correctly(monkeypatch):
    # Only touched pages take memory. A wrapped offset lands in front of the logits: it fails the test, not the process.
    width, tokens = 2**30, 3
    pages = mmap.mmap(-1, 4 * (2**31 + tokens * width), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    logits = torch.frombuffer(pages, dtype=torch.float32)[2**31 :].view(tokens, width)
    logits[:, 1] = torch.tensor([1.0, 2.0, 3.0])
    columns, partials = torch.ones(tokens, dtype=torch.int64), torch.zeros(4, tokens)

    # Visit each row's first block alone: the other 2**28 would take the interpreter weeks.
    with monkeypatch.context() as patch:
        patch.setitem(partials_kernel.fn.__globals__, "range", lambda start, stop, step: [start])
        launch(partials_kernel, (tokens,), logits, columns, partials, tokens, 1.0, WIDTH=width, BLOCK=4)
    assert partials[0].tolist() == partials[3].tolist() == [1, 2, 3]

    arguments = logits, columns, partials[0], torch.ones(tokens), logits, 1.0
    launch(logits_grad_kernel, (tokens, 1), *arguments, WIDTH=width, BLOCK=4)
    torch.testing.assert_close(logits[:, 0], -torch.tensor([-1.0, -2.0, -3.0]).exp())
