"""Triton's interpreter, enabled for one launch and patched where it differs from a GPU.

Triton's own switch, TRITON_INTERPRET, is read as each `@jit` function is defined, `tl.sum` and `tl.max` among them.
It has to be set before anyone imports Triton, and then binds the whole process.

This relies on the private `_patch_lang`, which swaps the builtins of each language module found among a function's
globals for interpreted ones and returns the means to undo that, and on its helper `_patch_lang_tensor`.
"""

import functools
import threading
from typing import Any

import triton
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The interpreter keeps the running program's id in a global, and so does our patching.
_LOCK = threading.Lock()

_interpreted = functools.cache(interpreter.InterpretedFunction)
_original_cast, _original_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
_original_patch_tensor = interpreter._patch_lang_tensor


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run one launch of `kernel` on the CPU."""
    with _LOCK:
        patches = interpreter._patch_lang(_language_modules)
        patches.set_attr(triton.JITFunction, "__call__", _call)
        patches.set_attr(InterpreterBuilder, "cast_impl", _cast)
        patches.set_attr(InterpreterBuilder, "create_dot", _dot)
        patches.set_attr(interpreter, "_patch_lang_tensor", _patch_tensor)
        try:
            _interpreted(kernel.fn)[grid](*arguments, **options)
        finally:
            patches.restore()


def _language_modules() -> tuple[Any, Any]:
    """Exist only to have both modules as globals: kernels use the builtins through `tl`, Triton's helpers `core`."""
    return tl, core


def _call(function: Any, *arguments: Any, **options: Any) -> Any:
    """Let an interpreted kernel call `@jit` functions that were defined for the compiler."""
    return _interpreted(function.fn).rewrite()(*arguments, **options)


def _cast(builder: Any, source: Any, target_type: Any) -> Any:
    """Round to bfloat16. Triton's interpreted cast truncates, which shrinks every gradient by 0.3%."""
    types = source.dtype.scalar, target_type.scalar
    if types == (tl.float32, tl.bfloat16):
        bits = source.data.view("uint32")
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16")  # to the nearest, ties to even
        rounded[source.data != source.data] = 0x7FC0  # NaN
        return TensorHandle(rounded, tl.bfloat16)
    if types == (tl.bfloat16, tl.float32):
        return TensorHandle((source.data.astype("uint32") << 16).view("float32"), tl.float32)
    return _original_cast(builder, source, target_type)


def _dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
    """Multiply in float32. Triton's interpreted product reads the bits of a bfloat16 as an integer."""
    return _original_dot(builder, _cast(builder, left, tl.float32), _cast(builder, right, tl.float32), *rest)


def _patch_tensor(tensor: Any, patches: Any) -> None:
    """Let a scalar be a loop bound, which Triton 3.6 can't do under numpy 2.4 and later."""
    _original_patch_tensor(tensor, patches)
    patches.set_attr(tensor, "__index__", lambda self: self.handle.data.item())
