"""NCCL's process groups, run over gloo. They refuse the tensors that NCCL refuses."""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.simulated_gpu import REPORT_VARIABLE
from tests.support.simulated_gpu.state import SimulatedGpuError, caller, check_memory, gpu_of, state

_nccl_groups = set()  # by name


def is_nccl(group):
    return (group or dist.group.WORLD).group_name in _nccl_groups


def run_collective(op, args, kwargs, tensors):
    name = op._schema.name
    (boxed,) = (arg for arg in args if isinstance(arg, torch.ScriptObject) and arg._type().name() == "ProcessGroup")
    if is_nccl(dist.ProcessGroup.unbox(boxed)) and name != "c10d::barrier":
        state.collectives[name] += 1
        if any(gpu_of(tensor) is None for tensor in tensors):
            raise SimulatedGpuError(f"CPU tensor in NCCL's {name}, at {caller()}")
        if any(gpu_of(tensor) != state.current_device for tensor in tensors):
            raise SimulatedGpuError(f"another rank's GPU in NCCL's {name}, at {caller()}")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise SimulatedGpuError(f"strided tensor in NCCL's {name}, at {caller()}")
        check_memory(name, tensors)
    if state.capture:
        state.capture.record(lambda *args: _wait(op(*args)), args, kwargs, None, [])
    return op(*args, **kwargs)


def _wait(result):
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()


def _write_report():
    """Leave this rank's counters for the test."""
    if (folder := os.environ.get(REPORT_VARIABLE)) and dist.is_initialized():
        counters = {name: getattr(state, name) for name in ("syncs", "kernels", "collectives", "graphs")}
        (Path(folder) / f"{dist.get_rank()}.json").write_text(json.dumps(counters))


def install():
    init, new, destroy, backend_of = (
        dist.init_process_group,
        dist.new_group,
        dist.destroy_process_group,
        dist.get_backend,
    )

    def init_process_group(backend=None, *args, device_id=None, **kwargs):
        init("gloo", *args, **kwargs)
        if backend != "gloo":
            _nccl_groups.add(dist.group.WORLD.group_name)

    def new_group(*args, backend=None, pg_options=None, device_id=None, **kwargs):
        group = new(*args, backend="gloo", **kwargs)
        if isinstance(group, dist.ProcessGroup) and (backend or get_backend()) != "gloo":
            _nccl_groups.add(group.group_name)
        return group

    def destroy_process_group(group=None):
        _write_report()
        destroy(group)
        if group is None:
            _nccl_groups.clear()  # torch uses the names again

    def get_backend(group=None):
        return "nccl" if is_nccl(group) else backend_of(group)

    for function in (init_process_group, new_group, destroy_process_group, get_backend):
        setattr(dist, function.__name__, function)
    c10d._get_object_coll_device = lambda group=None: "cuda" if is_nccl(group) else "cpu"
