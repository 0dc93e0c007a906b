import os

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from hybrid_grpo_kernels import token_logprobs
from hybrid_grpo_kernels.backend import launch
from tests.kernels.reference import inputs


@triton.jit
def failing_kernel(values):
    tl.static_assert(False, "meant to fail")


def triton_state():
    builtins = tl.load, tl.exp, tl.reduce, tl.core.reduce, tl.range, tl.math.exp, tl.tensor.__add__
    mended = interpreter.InterpreterBuilder.create_dot, interpreter._patch_lang_tensor
    return *builtins, *mended, triton.JITFunction.__call__, triton.knobs.runtime.interpret, dict(os.environ)


def test_interpreting_leaves_triton_as_it_was_even_after_an_error():
    assert isinstance(tl.sum, triton.JITFunction), "TRITON_INTERPRET must be unset for this test"
    before = triton_state()
    token_logprobs(*inputs(), backend="triton")
    assert triton_state() == before
    with pytest.raises(InterpreterError, match="meant to fail"):
        launch(failing_kernel, (1,), torch.zeros(1))
    assert triton_state() == before
    assert tl.core.is_builtin(tl.load) and tl.core.is_builtin(tl.core.reduce)
