"""Tensors on the simulated GPUs: tracks each one's device, refuses what CUDA refuses, and counts host syncs."""

import threading
from functools import cache

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_gpu import nccl
from tests.support.simulated_gpu.state import (
    CPU,
    SimulatedGpuError,
    caller,
    check_memory,
    count_sync,
    gpu_index,
    gpu_of,
    on_plain_cpu,
    put_on,
    state,
    tensors_in,
    unless_plain,
)

Base = torch._C.TensorBase
KERNELS = {}  # by "namespace::name" or "namespace::name.overload": PyTorch forms of operators that only CUDA has
MIXES_DEVICES = {"aten::copy_", "aten::_has_compatible_shallow_copy_type", "aten::set_", "aten::_foreach_copy_"}
TAKES_CPU_INDICES = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
ALWAYS_SYNCS = {
    *("aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", "aten::equal"),
    *("aten::nonzero", "aten::masked_select", "aten::_unique2", "aten::unique_consecutive", "aten::bincount"),
}


def kernel(*names):
    """Register the decorated function as the CUDA kernel of these operators."""

    def register(function):
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


class SimulatedDevice(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in((*args, *kwargs.values()))
        if any(isinstance(tensor, torch._subclasses.FakeTensor) for tensor in inputs):
            return op(*args, **kwargs)
        name = op._schema.name
        on_gpu = [tensor for tensor in inputs if gpu_of(tensor) is not None]
        if op.namespace == "c10d":
            return nccl.run_collective(op, args, kwargs, inputs)
        if on_gpu and op.namespace == "vllm":  # written in Python, so each operator inside is checked
            with self:
                return op._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
        if on_gpu and _is_composite(op):  # in inference mode, torch has not split it into its parts yet
            with self:
                return op.decompose(*args, **kwargs)
        gpu = gpu_of(on_gpu[0]) if on_gpu else None
        if on_gpu and not op.is_view:
            _check_operator(op, args, kwargs, inputs, on_gpu)
        if (wanted := gpu_index(kwargs.get("device"))) is not None:
            gpu, kwargs = wanted, kwargs | {"device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        replacement = KERNELS.get(f"{name}.{op._overloadname}") or KERNELS.get(name)
        if replacement and (on_gpu or op.namespace != "aten"):
            state.kernels[name] += 1
            op, gpu = replacement, state.current_device
        state.in_kernel = True
        try:
            result = op(*args, **kwargs)
        finally:
            state.in_kernel = False
        if gpu is not None:
            held = {tensor.untyped_storage() for tensor in inputs}
            created = [tensor for tensor in tensors_in([result]) if tensor.untyped_storage() not in held]
            for tensor in created:
                put_on(tensor, gpu)
            if state.capture and (created or not hasattr(op, "_schema") or op._schema.is_mutable):
                state.capture.record(op, args, kwargs, result, created)
        return result


@cache
def _is_composite(op):
    return op.has_kernel_for_dispatch_key("CompositeImplicitAutograd") and not op.has_kernel_for_dispatch_key("CUDA")


def _check_operator(op, args, kwargs, inputs, on_gpu):
    name, gpus = op._schema.name, {gpu_of(tensor) for tensor in inputs}
    if name != "aten::set_":
        check_memory(name, on_gpu)
    if name in ALWAYS_SYNCS or _has_data_dependent_shape(name, args, kwargs):
        count_sync()
    if len(gpus) == 1:
        return
    if name == "aten::copy_" and None in gpus and not (args[2:] and args[2]) and not kwargs.get("non_blocking"):
        count_sync()
    if name in MIXES_DEVICES:
        return
    if name in TAKES_CPU_INDICES:
        inputs = tensors_in([args[0], *args[2:]])
    takes_scalars = torch.Tag.pointwise in op.tags or name in TAKES_CPU_INDICES or "fill" in name or "foreach" in name
    written = [value for value, formal in zip(args, op._schema.arguments, strict=False) if formal.is_write]
    on_cpu = [t for t in inputs if gpu_of(t) is None and t.numel() and (t.dim() or not takes_scalars)]
    on_cpu += [t for t in tensors_in([written, kwargs.get("out")]) if gpu_of(t) is None and t.numel()]
    if on_cpu or len(gpus - {None}) > 1:
        places = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in inputs)
        raise SimulatedGpuError(f"mixed devices in {op}, at {caller()}: {places}")


def _has_data_dependent_shape(name, args, kwargs):
    if name == "aten::index":
        return any(index is not None and index.dtype == torch.bool and gpu_of(index) is not None for index in args[1])
    return name == "aten::repeat_interleave" and kwargs.get("output_size") is None


class _CopyToDevice(torch.autograd.Function):
    """To C++ both devices are the CPU, so `Tensor.to` would not copy."""

    @staticmethod
    def forward(ctx, tensor, gpu):
        ctx.source = gpu_of(tensor)
        with on_plain_cpu():
            copy = torch.empty_like(tensor)
        return (copy if gpu is None else put_on(copy, gpu)).copy_(tensor, non_blocking=True)

    @staticmethod
    def backward(ctx, gradient):
        return _CopyToDevice.apply(gradient, ctx.source), None


@unless_plain(Base.to)
def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], torch.Tensor):
        device = args[0].device
    if tensor.is_meta or (device is not None and device.type == "meta"):
        return Base.to(tensor, *args, copy=copy, **kwargs)
    converted = Base.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
    if device is None or gpu_index(device) == gpu_of(tensor):
        return converted
    if not non_blocking:
        count_sync()
    return _CopyToDevice.apply(converted, gpu_index(device))


@unless_plain(Base.device.__get__)
def _device(tensor):
    gpu = gpu_of(tensor)
    return Base.device.__get__(tensor) if gpu is None else torch.device("cuda", gpu)


@unless_plain(Base.type)
def _type(tensor, *args, **kwargs):
    result = Base.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and tensor.is_cuda else result


@unless_plain(Base.numpy)
def _numpy(tensor, force=False):
    if tensor.is_cuda and not force:
        raise SimulatedGpuError(f"numpy() of a GPU tensor, at {caller()}")
    tensor = tensor.cpu()
    with on_plain_cpu():
        return tensor.numpy(force=force)


@unless_plain(Base.tolist)
def _tolist(tensor):
    tensor = tensor.cpu()
    with on_plain_cpu():
        return tensor.tolist()


@unless_plain(Base.new_tensor)
def _new_tensor(tensor, data, dtype=None, device=None, **kwargs):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **kwargs)


def _default_device():
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), None)


def _from_data(factory):
    """Wrap a factory that builds its tensor on the CPU, where no dispatch mode sees the device."""

    def create(data, *args, device=None, **kwargs):
        if state.in_kernel or torch.compiler.is_dynamo_compiling():
            return factory(data, *args, device=device, **kwargs)
        if device is None:
            device = data.device if isinstance(data, torch.Tensor) else _default_device()
        if isinstance(data, torch.Tensor):
            return factory(data.to(device), *args, device=Base.device.__get__(data), **kwargs)
        kwargs.pop("pin_memory", None)
        if gpu_index(device) is None:
            return factory(data, *args, device=device, **kwargs)
        count_sync()
        return put_on(factory(data, *args, device=CPU, **kwargs), gpu_index(device))

    return create


def _like(factory):
    """Wrap a factory that takes a tensor. The dispatch mode can't tell `device="cpu"` from that tensor's own device."""

    def create(tensor, *args, **kwargs):
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cpu" or not tensor.is_cuda or torch.compiler.is_compiling():
            return factory(tensor, *args, **kwargs)
        with on_plain_cpu():
            return factory(tensor, *args, **kwargs | {"pin_memory": False})

    return create


def _in_new_thread(run):
    def run_with_device(thread):
        with SimulatedDevice():  # a dispatch mode belongs to one thread
            run(thread)

    return run_with_device


def install():
    replaced = {
        "to": _to,
        "cpu": lambda tensor: tensor.to(CPU),
        "cuda": lambda tensor, device=None, **kwargs: tensor.to("cuda" if device is None else device, **kwargs),
        "device": property(_device),
        "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "get_device": lambda tensor: tensor.device.index if tensor.is_cuda else -1,
        "type": _type,
        "numpy": _numpy,
        "tolist": _tolist,
        "new_tensor": _new_tensor,
        "pin_memory": lambda tensor: tensor.clone(),
        # vLLM relies on its copy to pinned memory to make a transposed numpy array contiguous.
        "is_pinned": lambda tensor: tensor.is_cpu and tensor.is_contiguous(),
        "record_stream": lambda tensor, stream: None,
    }
    for name, value in replaced.items():
        setattr(torch.Tensor, name, value)
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    torch.empty_like, torch.zeros_like = _like(torch.empty_like), _like(torch.zeros_like)
    torch._efficientzerotensor = torch.zeros  # that kind of tensor has no storage to mark
    threading.Thread._bootstrap_inner = _in_new_thread(threading.Thread._bootstrap_inner)
    SimulatedDevice().__enter__()
