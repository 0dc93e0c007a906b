"""Memory that is in no tensor of ours. These figures are assumptions: no GPU has confirmed them."""

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.planning.cluster import GIB, Cluster

CUDA_BYTES = GIB  # the context, the kernels' code and cuBLAS's workspaces
NCCL_BYTES = 3 * GIB // 2  # the buffers of both engines' communicators
GRAPH_BYTES_PER_LAYER = GIB // 32  # vLLM's CUDA graphs, which stay while it sleeps
HOST_BYTES_PER_RANK = 6 * GIB  # the interpreter, the libraries and the data
FRAGMENTS = 0.15  # of the short-lived tensors' size: gaps in torch's allocator, as rows differ in length
BUSIEST_EXPERT_RANK = 1.5  # times an even share of the tokens, under expert parallelism
MARGIN = 0.05  # of a GPU is left empty, for the plan's own error


def overhead_bytes(cluster: Cluster, sampler: SamplerSettings, layers: int) -> int:
    if sampler.uses_server:  # the weight channel is a communicator too
        return CUDA_BYTES + NCCL_BYTES
    graphs = layers * GRAPH_BYTES_PER_LAYER if sampler.use_vllm and not sampler.vllm_enforce_eager else 0
    return CUDA_BYTES + (NCCL_BYTES if cluster.ranks > 1 else 0) + graphs


def usable_bytes(cluster: Cluster) -> int:
    return int(cluster.gpu_bytes * (1 - MARGIN))
