"""The settings that decide where and how fast the work runs, and never its result."""

from typing import Literal

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class SamplerSettings(SettingsGroup):
    """Sampler"""

    use_vllm: bool | None = Field(None, description="left out: vLLM on a GPU where it is installed, else transformers")
    vllm_mode: Literal["colocate"] = Field("colocate", description="vLLM runs in the trainer's processes")
    vllm_tensor_parallel_size: int | None = Field(None, ge=1, description="left out: the trainer's")
    vllm_gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="share of a GPU for vLLM's allocations; left out: the KV cache is sized for you"
    )
    vllm_kv_cache_gb: float | None = Field(None, gt=0, description="GiB of KV cache per rank; left out: planned")
    vllm_max_model_len: int | None = Field(
        None, ge=2, description="most tokens in a prompt and its completion; left out: what the data needs"
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    sync_bucket_mb: float = Field(256.0, ge=0.001, description="MiB per rank for weights on their way between layouts")

    @property
    def bucket_bytes(self) -> int:
        return int(self.sync_bucket_mb * 2**20)


class ParallelSettings(SettingsGroup):
    """Trainer layout (data parallelism is what remains)"""

    tensor_model_parallel_size: int | None = Field(None, ge=1, description="ranks that split each layer; left out: 1")
    pipeline_model_parallel_size: int | None = Field(None, ge=1, description="stages of layers; left out: 1")
    sequence_parallel: bool | None = Field(None, description="split activations over the TP ranks; left out: false")
    gradient_checkpointing: bool | None = Field(None, description="recompute each layer in the backward pass")
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="most tokens in a micro-batch, which always has room for one prompt and completion"
    )


class MemorySettings(SettingsGroup):
    """Taking turns on a GPU"""

    sleep_level: int | None = Field(
        None,
        ge=0,
        le=2,
        description="while training, vLLM keeps all (0), moves its weights to the host (1) or drops them (2)",
    )
    offload_model: bool | None = Field(None, description="the trainer's weights and the reference wait on the host")
    offload_optimizer: bool | None = Field(None, description="master weights and Adam live and step on the host")
