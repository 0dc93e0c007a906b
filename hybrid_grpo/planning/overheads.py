"""Memory that is in no tensor of ours. No GPU has confirmed these figures; docs/memory.md says where each is from."""

from hybrid_grpo.config.mesh import Mesh
from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.planning.cluster import GIB, Cluster

CUDA_BYTES = GIB  # the context, the kernels' code and cuBLAS's workspaces
COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers for one group of ranks
# vLLM's own, on an H100: 128 MiB in its CustomAllreduce and 64 in its SymmMemCommunicator.
ALL_REDUCE_BYTES = 192 * 2**20
GRAPH_BYTES_PER_LAYER = GIB // 32  # one set of vLLM's CUDA graphs, at its default capture sizes
HOST_BYTES_PER_RANK = 6 * GIB  # the interpreter, the libraries and the data
FRAGMENTS = 0.15  # of the short-lived tensors' size: gaps in torch's allocator, as rows differ in length
BUSIEST_EXPERT_RANK = 1.5  # times an even share of the tokens, under expert parallelism
MARGIN = 0.05  # of a GPU is left empty, for the plan's own error


def process_bytes(cluster: Cluster) -> int:
    """Returns what every rank holds: CUDA's own memory, and the default group, through which weights are loaded."""
    return CUDA_BYTES + COMMUNICATOR_BYTES * (cluster.ranks > 1)


def trainer_communication_bytes(cluster: Cluster, dims: Dimensions, mesh: Mesh, uses_server: bool) -> int:
    """Returns NCCL's memory for the trainer's groups. torch makes a communicator only for a group that is used."""
    stage_ranks = cluster.ranks // mesh.pp
    is_used = {
        "gradient norm": cluster.ranks > 1,
        "TP": mesh.tp > 1,
        "copies of a KV head": mesh.tp > dims.kv_heads,
        "CP": mesh.cp > 1,
        "DP with CP": stage_ranks > mesh.tp,
        "PP": mesh.pp > 1,
        "tied embedding": mesh.pp > 1 and dims.tied,
        "EP, for tokens": mesh.ep > 1,
        "EP, for their counts": mesh.ep > 1,
        "DP of the experts": dims.experts is not None and stage_ranks > mesh.ep,
        "weights for the server": uses_server,
    }
    return COMMUNICATOR_BYTES * sum(is_used.values())


def vllm_communication_bytes(dims: Dimensions, tp: int) -> int:
    """Returns the memory of vLLM's communicators. With experts it makes one for EP too, although EP is off."""
    communicators = 2 if dims.experts else 1
    return communicators * COMMUNICATOR_BYTES + ALL_REDUCE_BYTES if tp > 1 else 0


def usable_bytes(cluster: Cluster) -> int:
    return int(cluster.gpu_bytes * (1 - MARGIN))
