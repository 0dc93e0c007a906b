"""Triton launches on the simulated GPU. The real kernels run under Triton's interpreter."""

import ast
from dataclasses import replace
from math import prod

import torch
from wrapt import register_post_import_hook

from tests.support.simulated_gpu.driver import constant, nothing
from tests.support.simulated_gpu.state import (
    GPU_COUNT,
    SimulatedGpuError,
    caller,
    check_memory,
    gpu_of,
    on_plain_cpu,
    state,
    tensors_in,
)


def _launch(kernel, *args, grid, warmup, **kwargs):
    from hybrid_grpo_kernels.interpreter import interpret

    if warmup:  # only compiles
        return
    name = kernel.fn.__name__
    if callable(grid):  # the interpreter would give it pointers in place of tensors
        defaults = {each.name: each.default for each in kernel.params if each.has_default}
        grid = grid(defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
    described = [getattr(value, "base", value) for value in (*args, *kwargs.values())]  # TMA descriptors have a `base`
    tensors = [tensor for tensor in tensors_in(described) if tensor.numel()]
    if any(gpu_of(tensor) != state.current_device for tensor in tensors):
        raise SimulatedGpuError(f"the Triton kernel {name} got a tensor that is not on its GPU, at {caller()}")
    check_memory(name, tensors)
    state.kernels[f"triton::{name}"] += 1

    def run(*args, **kwargs):
        interpret(kernel, grid, *args, **kwargs)

    if state.capture:
        state.capture.record(run, args, kwargs, None, [])
    with on_plain_cpu(), torch.inference_mode():
        run(*args, **kwargs)


def _compute_bfloat16_in_float32(interpreter):
    """The interpreter holds a bfloat16 as 16 bits, and would add, negate or compare those as integers."""
    import triton.language as tl

    builder = interpreter.InterpreterBuilder
    integer_op, integer_unary_op = builder.binary_op, builder.unary_op

    def binary_op(self, left, right, op):
        if left.dtype.scalar != tl.bfloat16:
            return integer_op(self, left, right, op)
        result = integer_op(self, self.cast_impl(left, tl.float32), self.cast_impl(right, tl.float32), op)
        return result if result.data.dtype == bool else self.cast_impl(result, tl.bfloat16)

    def unary_op(self, value, op):
        if value.dtype.scalar != tl.bfloat16:
            return integer_unary_op(self, value, op)
        return self.cast_impl(integer_unary_op(self, self.cast_impl(value, tl.float32), op), tl.bfloat16)

    builder.binary_op, builder.unary_op = binary_op, unary_op
    builder.get_bf16 = lambda self, value: self.cast_impl(self.get_fp32(value), tl.bfloat16)


def _read_fp8_values(interpreter):
    """The interpreter holds an FP8 value as 8 bits, and its cast before a product would take those as an integer."""
    import triton.language as tl

    cast = interpreter.InterpreterBuilder.cast_impl
    with on_plain_cpu():
        values = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()

    def cast_impl(self, source, target_type):
        if source.dtype.scalar == tl.float8e4nv and target_type.scalar == tl.float32:
            return interpreter.TensorHandle(values[source.data], tl.float32)
        return cast(self, source, target_type)

    interpreter.InterpreterBuilder.cast_impl = cast_impl


def _skip_needless_work(interpreter):
    interpreter.GridExecutor._restore_args_dev = nothing  # the kernel has written to the arguments' own memory
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # its result is read only in debug mode


def _allow_bf16x3(interpreter):
    """The interpreter multiplies in float32, whichever precision a kernel names."""
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")
    builder.options = replace(builder.options, allowed_dot_input_precisions=precisions)


def _make_loop_variables_tensors(interpreter):
    """The compiler does so, and kernels call `.to` on them. The interpreter converts only what is assigned."""

    def visit_for(transformer, loop):
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
            name = ast.unparse(loop.target)
            loop.body.insert(0, ast.parse(f"{name} = {name}").body[0])
        return transformer.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit_for


def _run_untuned(tuner, *args, **kwargs):
    """Nothing can be timed, so take the largest tiles, which the interpreter runs fastest."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    config = max(tuner.prune_configs(kwargs), key=lambda each: prod(each.kwargs.values()))
    if config.pre_hook:
        config.pre_hook(tuner.nargs | kwargs | config.all_kwargs())
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


def _patch_triton(triton):
    triton.JITFunction.run, triton.runtime.Autotuner.run = _launch, _run_untuned
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(constant(True))


def _skip_dependent_launches(cuda):
    """These let a kernel start before the previous one ends. Here each ends first."""
    cuda.gdc_wait = cuda.gdc_launch_dependents = nothing


def _show_fla_the_gpu(hardware):
    """FLA asks Triton's driver, which would load CUDA, and then keeps the answers."""
    vars(hardware).update(IS_NVIDIA=True, IS_NVIDIA_HOPPER=True, IS_TF32_SUPPORTED=True)
    hardware.get_all_max_shared_mem = constant([hardware.Backend.HOPPER.value] * GPU_COUNT)


def install():
    register_post_import_hook(_skip_dependent_launches, "triton.language.extra.cuda")
    register_post_import_hook(_show_fla_the_gpu, "fla.utils.hardware")
    register_post_import_hook(_patch_triton, "triton")
    register_post_import_hook(_read_fp8_values, "triton.runtime.interpreter")
    for patch in (_compute_bfloat16_in_float32, _allow_bf16x3, _make_loop_variables_tensors, _skip_needless_work):
        register_post_import_hook(patch, "triton.runtime.interpreter")
