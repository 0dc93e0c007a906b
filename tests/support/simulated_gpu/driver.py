"""The simulated driver: torch.cuda, torch.accelerator, NVML and libcuda, for a node of H100s."""

import ctypes
import subprocess
from contextlib import contextmanager
from inspect import isfunction
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
from wrapt import register_post_import_hook

from tests.support.simulated_gpu.state import GPU_COUNT, MEMORY_BYTES, count_sync, gpu_index, state

NAME, CAPABILITY = "Simulated H100", (9, 0)
# vLLM's extensions link to these. Each answers CUDA_ERROR_NO_DEVICE: only the operators' schemas are needed.
LIBCUDA_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxSetCurrent", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain"),
    *("cuGetErrorString", "cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled"),
    *("cuMemAddressFree", "cuMemAddressReserve", "cuMemCreate", "cuMemGetAllocationGranularity", "cuMemMap"),
    *("cuMemRelease", "cuMemSetAccess", "cuMemUnmap"),
)


def nothing(*args, **kwargs):
    return None


def constant(value):
    return lambda *args, **kwargs: value


class Event:
    """Work is done when its call returns, so every event has happened."""

    def __init__(self, *args, **kwargs):
        pass

    record = wait = nothing
    query = constant(True)

    def synchronize(self):
        count_sync()


class Stream(Event):
    cuda_stream = 0
    wait_stream = wait_event = __enter__ = __exit__ = nothing

    def is_capturing(self):
        return state.capture is not None

    @property
    def device(self):
        return torch.device("cuda", state.current_device)

    def record_event(self, event=None):
        return event or Event()


class _AnyGenerator(type(torch._C.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """A CPU generator, whichever device is named."""

    def __new__(cls, device="cpu"):
        return torch._C.Generator()


def set_device(device):
    state.current_device = gpu_index(device)


class OnDevice:
    def __init__(self, device):
        self.idx = gpu_index(device)

    def __enter__(self):
        self._outer = state.current_device
        state.current_device = self._outer if self.idx in (None, -1) else self.idx

    def __exit__(self, *error):
        state.current_device = self._outer


@contextmanager
def on_stream(stream):
    yield


def properties(device=None):
    return SimpleNamespace(
        name=NAME,
        major=CAPABILITY[0],
        minor=CAPABILITY[1],
        total_memory=MEMORY_BYTES,
        is_integrated=False,
        multi_processor_count=2,  # persistent kernels launch a program for each
        uuid=f"simulated-{gpu_index('cuda' if device is None else device)}",
    )


def _load_libcuda():
    source = "".join(f"int {name}() {{ return 100; }}\n" for name in LIBCUDA_FUNCTIONS)
    source += "int cuDriverGetVersion(int *version) { *version = 13000; return 0; }\n"
    with TemporaryDirectory() as folder:
        library = Path(folder) / "libcuda.so.1"
        command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def _patch_nvml(nvml):
    vars(nvml).update(
        nvmlInit=nothing,
        nvmlShutdown=nothing,
        nvmlDeviceGetCount=constant(GPU_COUNT),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetCudaComputeCapability=constant(CAPABILITY),
        nvmlDeviceGetName=constant(NAME),
        nvmlDeviceGetUUID=lambda index: properties(index).uuid,
        nvmlDeviceGetMemoryInfo=constant(SimpleNamespace(total=MEMORY_BYTES)),
        nvmlSystemGetConfComputeState=lambda found: 0,
    )


def _replace(module, **values):
    """Give each name a function of its own, because Dynamo looks torch's functions up by identity."""

    def copy(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    vars(module).update({name: copy(value) if isfunction(value) else value for name, value in values.items()})


def install():
    generator, stream = torch.Generator(), Stream()
    common = {
        "is_available": constant(True),
        "device_count": constant(GPU_COUNT),
        "synchronize": lambda device=None: count_sync(),
        "current_stream": constant(stream),
        "set_stream": nothing,
        "empty_cache": nothing,
        "reset_peak_memory_stats": nothing,
        "memory_stats": constant({}),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), constant(0)),
    }
    free_and_total = constant((MEMORY_BYTES - 2**30, MEMORY_BYTES))
    _replace(
        torch.accelerator,
        **common,
        current_device_index=lambda: state.current_device,
        set_device_index=set_device,
        device_index=OnDevice,
        get_memory_info=free_and_total,
        empty_host_cache=nothing,
    )
    _replace(
        torch.cuda,
        **common,
        _lazy_init=nothing,
        current_device=lambda: state.current_device,
        set_device=set_device,
        device=OnDevice,
        get_device_properties=properties,
        mem_get_info=free_and_total,
        default_stream=constant(stream),
        stream=on_stream,
        Stream=Stream,
        Event=Event,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda *args, **kwargs: generator.get_state(),
        set_rng_state=lambda value, *args, **kwargs: generator.set_state(value),
        default_generators=(generator,) * GPU_COUNT,
        cudart=constant(SimpleNamespace(cudaHostRegister=constant(0), cudaHostUnregister=constant(0))),
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.Event, torch.Stream, torch.Generator = Event, Stream, Generator
    torch._C._cuda_clearCublasWorkspaces = nothing
    torch._subclasses.fake_tensor.init_gpu_context = nothing
    torch._subclasses.FakeTensorMode.avoid_device_init = True  # Dynamo traces with fake CUDA tensors
    _load_libcuda()
    for name in ("pynvml", "vllm.third_party.pynvml"):
        register_post_import_hook(_patch_nvml, name)
