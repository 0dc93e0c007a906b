"""Runs a Triton kernel where its tensors are: compiled on a GPU, interpreted on a CPU.

Triton's own switch, TRITON_INTERPRET, is read as each `@jit` function is defined, `tl.sum` and `tl.max` among them.
It has to be set before anyone imports Triton, and then binds the whole process. Here it is chosen launch by launch.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import core

# The interpreter keeps the running program's id in a global, and so does our patching.
_INTERPRETER_LOCK = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """`kernel[grid](first, *rest, **options)` on the device of `first`."""
    if first.is_cuda:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.device):
            kernel[grid](first, *rest, **options)
    else:
        with _INTERPRETER_LOCK, _interpreting():
            _interpreted(kernel.fn)[grid](first, *rest, **options)


@functools.cache
def _interpreted(function: Any) -> Any:
    from triton.runtime.interpreter import InterpretedFunction  # Imports numpy, which a GPU launch doesn't need.

    return InterpretedFunction(function)


@contextmanager
def _interpreting() -> Iterator[None]:
    """Lets an interpreted kernel call `@jit` functions that were defined for the compiler.

    Relies on the private `_patch_lang`. It swaps the builtins of each language module found among a function's
    globals for interpreted ones, and returns the means to undo that.
    """
    from triton.runtime.interpreter import _patch_lang

    compiled_call = triton.JITFunction.__call__
    patches = _patch_lang(_language_modules)
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: _interpreted(self.fn).rewrite()(*args, **kwargs)
    try:
        yield
    finally:
        triton.JITFunction.__call__ = compiled_call
        patches.restore()


def _language_modules() -> tuple[Any, Any]:
    """A function with both among its globals: kernels reach the builtins through `tl`, Triton's helpers by `core`."""
    return tl, core
