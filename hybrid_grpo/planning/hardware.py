"""The hardware that a plan is made for, and the GPU memory that CUDA, NCCL and vLLM take outside our tensors."""

from dataclasses import dataclass
from math import floor
from pathlib import Path

import psutil
import torch

from hybrid_grpo.config.engines import HardwareSettings, ParallelDims
from hybrid_grpo.distributed.requirements import check_driver, start_cuda
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.cards import USUAL_CARD, Card, find_card, named_card

GIB = 2**30
USUAL_GPU_GIB = 80.0
USUAL_GPUS_PER_NODE = 8

CUDA_BYTES = GIB  # the context, the kernels' code and cuBLAS's workspaces
COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers for one group of ranks
# vLLM's own, on an H100: 128 MiB in its CustomAllreduce and 64 in its SymmMemCommunicator.
ALL_REDUCE_BYTES = 192 * 2**20
GRAPH_BYTES_PER_LAYER = GIB // 32  # one set of vLLM's CUDA graphs, at its default capture sizes
HOST_BYTES_PER_RANK = 6 * GIB  # the interpreter, the libraries and the data
FRAGMENTATION = 0.15  # of the short-lived tensors' size: gaps in torch's allocator, as micro-batches differ in length
BUSIEST_EXPERT_RANK = 1.5  # times an even share of the tokens, under expert parallelism
MARGIN = 0.05  # of a GPU is left empty, for the plan's own error


@dataclass(frozen=True)
class Cluster:
    """The number of ranks, and the memory that they have."""

    ranks: int
    ranks_per_node: int
    gpu_bytes: int = 0  # per GPU; 0 where the ranks run on the CPU
    host_bytes: int | None = None  # CPU RAM per node; None where it is unknown

    @property
    def on_gpu(self) -> bool:
        return self.gpu_bytes > 0

    def in_a_node(self, size: int) -> bool:
        """Return whether groups of this many consecutive ranks don't span nodes."""
        return self.ranks_per_node % size == 0

    @classmethod
    def of(cls, hardware: HardwareSettings, ranks: int, ranks_per_node: int, *, dry_run: bool) -> "Cluster":
        """Return the launched ranks, on nodes assumed to be like this one. A dry run with --gpus uses the flags."""
        if hardware.gpus and dry_run:
            return cls._from_flags(hardware, hardware.gpus)
        if hardware.gpus and not gpu_count():
            raise UserError(f"--gpus {hardware.gpus}, but no GPU is visible. Add --dry_run true, or leave --gpus out.")
        for name, launched in (("gpus", ranks), ("gpus_per_node", ranks_per_node)):
            if getattr(hardware, name) not in (None, launched):
                raise UserError(
                    f"--{name} {getattr(hardware, name)} differs from the {launched} launched. It only describes "
                    "hardware to `plan` and to --dry_run true --gpus N; NPROC_PER_NODE and NNODES start the ranks."
                )
        if not gpu_count():
            if hardware.gpu or hardware.gpu_memory_gb or hardware.host_memory_gb:
                raise UserError("--gpu, --gpu_memory_gb and --host_memory_gb need a GPU, or --dry_run true --gpus N.")
            return cls(ranks, ranks_per_node)
        check_driver()
        return cls(ranks, ranks_per_node, _gpu_bytes(hardware.gpu_memory_gb), _host_bytes(hardware) or node_memory())

    @classmethod
    def _from_flags(cls, hardware: HardwareSettings, gpus: int) -> "Cluster":
        per_node = min(hardware.gpus_per_node or USUAL_GPUS_PER_NODE, gpus)
        if gpus % per_node:
            raise UserError(f"--gpus {gpus} doesn't fill nodes of {per_node}. Give a --gpus_per_node that divides it.")
        named_gib = named_card(hardware.gpu).gib if hardware.gpu else None
        return cls(gpus, per_node, _gpu_bytes(hardware.gpu_memory_gb or named_gib), _host_bytes(hardware))


def node_memory(root: Path = Path("/")) -> int:
    """Return the node's RAM, or less if SLURM or a container limits this process's cgroup or one above it."""
    limits, listing = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):  # versions 2 and 1
            own = Path(group.lstrip("/"))
            files = [root / "sys/fs/cgroup" / controller / folder / name for folder in (own, *own.parents)]
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdecimal()]
    return min(limits)


def card_of(hardware: HardwareSettings) -> Card:
    """Return the card to estimate times for: the one that --gpu names, else the visible one if known, else an H100."""
    if hardware.gpu:
        return named_card(hardware.gpu)
    if not gpu_count():
        return USUAL_CARD
    start_cuda()
    return find_card(torch.cuda.get_device_properties(0).name) or USUAL_CARD


def _gpu_bytes(given_gib: float | None) -> int:
    return max(int((given_gib or _visible_gib() or USUAL_GPU_GIB) * GIB), 1)


def _host_bytes(hardware: HardwareSettings) -> int | None:
    return None if hardware.host_memory_gb is None else int(hardware.host_memory_gb * GIB)


def _visible_gib() -> float | None:
    """Return the smallest GPU's size, rounded down to half a GiB: drivers report one card slightly differently."""
    if not gpu_count():
        return None
    start_cuda()
    sizes = [torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count())]
    return floor(2 * min(sizes) / GIB) / 2


def process_bytes(cluster: Cluster) -> int:
    """Return what every rank holds: CUDA's own memory, and the default group, through which weights are loaded."""
    return CUDA_BYTES + COMMUNICATOR_BYTES * (cluster.ranks > 1)


def trainer_communication_bytes(cluster: Cluster, spec: ModelSpec, mesh: ParallelDims, uses_server: bool) -> int:
    """Return NCCL's memory for the trainer's groups. torch makes a communicator only for a group that is used."""
    stage_ranks = cluster.ranks // mesh.pp
    is_used = {
        "gradient norm": cluster.ranks > 1,
        "TP": mesh.tp > 1,
        "copies of a KV head": any(block.has_replicated_heads(mesh.tp) for block in spec.blocks),
        "CP": mesh.cp > 1,
        "DP with CP": stage_ranks > mesh.tp,
        "PP": mesh.pp > 1,
        "tied embedding": mesh.pp > 1 and spec.tied,
        "EP": mesh.ep > 1,
        "DP of the experts": spec.experts is not None and stage_ranks > mesh.ep,
        "weights for the server": uses_server,
    }
    return COMMUNICATOR_BYTES * sum(is_used.values())


def vllm_communication_bytes(spec: ModelSpec, tp: int) -> int:
    """Return the memory of vLLM's communicators. With experts it makes one for EP too."""
    communicators = 2 if spec.experts else 1
    return communicators * COMMUNICATOR_BYTES + ALL_REDUCE_BYTES if tp > 1 else 0


def usable_bytes(cluster: Cluster) -> int:
    """Return how much of a GPU a plan may use. Its flags must also fit a run, which rounds the GPU's size down.

    A card that is sold as 80 GB reports a little over 79 GiB.
    """
    gib = cluster.gpu_bytes / GIB
    return int((USUAL_CARD.gib if gib == USUAL_GPU_GIB else floor(2 * gib) / 2) * GIB * (1 - MARGIN))
