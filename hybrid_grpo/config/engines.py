"""The settings of the sampler, the parallel layout, memory use and the hardware."""

import os
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, SecretStr

from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.errors import UserError

# Limits per vLLM step, which bound its activations. vLLM's own defaults assume that it has the GPU to itself.
VLLM_MAX_SEQUENCES = 256
VLLM_MAX_BATCHED_TOKENS = 8192
# The prefix cache shares whole blocks. With vLLM's default of 64, a group would not share a short prompt at all.
VLLM_BLOCK_TOKENS = 16
VLLM_MAX_TEMPERATURE = 2.0  # vLLM's own limit

MICRO_BATCHES_PER_STAGE = 4  # a pipeline needs several micro-batches per stage to keep busy

LOOPBACK = "127.0.0.1"
USUAL_PORT = 8000
KEY_VARIABLE = "VLLM_API_KEY"


class SamplerSettings(SettingsGroup):
    """Sampler (the rollout engine)"""

    use_vllm: bool | None = Field(
        None, description="sample with vLLM instead of transformers (default: true on a GPU if vLLM is installed)"
    )
    vllm_mode: Literal["colocate", "server"] = Field(
        "colocate", description="colocate runs vLLM inside every training process; server uses `hybrid-grpo rollout`"
    )
    vllm_device: str | None = Field(
        None,
        description="start a rollout server on this device: auto, cuda:N or cpu; if no GPU is free, vLLM is colocated",
    )
    vllm_tensor_parallel_size: int | None = Field(
        None, ge=1, description="vLLM's tensor-parallel size (default: planned)"
    )
    vllm_gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="largest fraction of a GPU's memory for vLLM's own allocations (default: planned)"
    )
    vllm_kv_cache_gb: float | None = Field(None, gt=0, description="GiB of KV cache per rank (default: planned)")
    vllm_max_model_len: int | None = Field(
        None,
        ge=2,
        description="maximum number of tokens in a prompt plus its completion (default: what the data needs, "
        "rounded up)",
    )
    vllm_max_num_seqs: int | None = Field(
        None,
        ge=1,
        le=VLLM_MAX_BATCHED_TOKENS,
        description="maximum number of sequences that each vLLM replica runs at once (default: planned)",
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    router_replay: bool = Field(
        False, description="for MoE models, route each token in training to the experts that vLLM chose"
    )
    sync_bucket_mb: float = Field(
        256.0,
        ge=0.001,
        description="MiB per rank for the buffer that moves weights between layouts, as in the weight sync",
    )

    @property
    def uses_server(self) -> bool:
        return self.vllm_mode == "server" and self.use_vllm is not False

    @property
    def tp_size(self) -> int:
        """--vllm_tensor_parallel_size, or 1 if that is unset. It stays unset for a server, which is not planned."""
        return self.vllm_tensor_parallel_size or 1

    @property
    def replica_ranks(self) -> int:
        """The number of trainer ranks that sample together. With a server, each rank sends its own requests."""
        return 1 if self.uses_server else self.tp_size

    @property
    def kv_cache_bytes(self) -> int | None:
        return int(self.vllm_kv_cache_gb * 2**30) if self.vllm_kv_cache_gb else None

    @property
    def bucket_bytes(self) -> int:
        return int(self.sync_bucket_mb * 2**20)


def _version_number(value: object) -> object:
    """Convert a command line's text. Any other value is left for the field to refuse."""
    return int(value) if isinstance(value, str) and value.isdecimal() else value


class ParallelSettings(SettingsGroup):
    """Trainer parallelism (planned unless given; the remaining ranks are data parallel)"""

    tensor_model_parallel_size: int | None = Field(
        None, ge=1, description="tensor-parallel (TP) size: ranks that split each layer"
    )
    pipeline_model_parallel_size: int | None = Field(
        None, ge=1, description="pipeline-parallel (PP) size: number of pipeline stages"
    )
    context_parallel_size: int | None = Field(
        None, ge=1, description="context-parallel (CP) size: ranks that split the tokens of each packed sequence"
    )
    expert_model_parallel_size: int | None = Field(
        None, ge=1, description="expert-parallel (EP) size: ranks that split each layer's experts"
    )
    sequence_parallel: bool | None = Field(None, description="split the activations over the TP ranks")
    tp_comm_overlap: bool = Field(
        False,
        description="with LoRA and sequence parallelism, multiply a rank's own tokens while the other ranks' are in "
        "transit; up to two more GEMMs in each linear",
    )
    gradient_checkpointing: bool | None = Field(
        None, description="recompute each layer's activations in the backward pass"
    )
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="maximum number of tokens in a micro-batch, which always has room for one prompt and completion",
    )
    transformer_impl: Literal["local", "transformer_engine"] = Field(
        "local",
        description="use Megatron's own linear layers, or Transformer Engine's, which have not run on a GPU yet",
    )
    flash_attention_version: Annotated[Literal[2, 4], BeforeValidator(_version_number)] | None = Field(
        None,
        description="FlashAttention's version for training on a GPU (default: 4 on Hopper and Blackwell if it passes a "
        "check at start-up, else 2)",
    )
    deepspeed: Literal["zero0", "zero1", "zero2", "zero3", "zero1_offload", "zero2_offload", "zero3_offload"] | None = (
        Field(
            None,
            description="DeepSpeed itself is not used; below zero3 the planner doesn't split the model, and _offload "
            "sets --offload_optimizer true",
        )
    )
    ds3_gather_for_generation: bool | None = Field(None, description="has no effect: the sampler has its own layout")


class MemorySettings(SettingsGroup):
    """Offloading and sleep (planned unless given)"""

    sleep_level: int | None = Field(
        None,
        ge=0,
        le=2,
        description="during training, vLLM keeps all its memory (0), or frees its KV cache and also offloads (1) or "
        "discards (2) its weights, unless they are shared",
    )
    offload_model: bool | None = Field(
        None,
        description="free the gradients, and move the reference model and the policy to the CPU, while they are not in "
        "use; the policy stays if its weights are shared or a server samples",
    )
    offload_optimizer: bool | None = Field(
        None, description="keep the master weights and Adam's state on the CPU, and run the optimizer step there"
    )
    check_memory: bool = Field(
        True,
        description="refuse a job that the plan says won't fit; false runs it in the layout that needs the least "
        "memory",
    )


class HardwareSettings(SettingsGroup):
    """Hardware to plan for"""

    gpus: int | None = Field(
        None, ge=1, description="total number of GPUs in the job, to make a plan or a dry run on another machine"
    )
    gpus_per_node: int | None = Field(
        None, ge=1, description="GPUs per node, with --gpus (default: 8, or --gpus if that is fewer)"
    )
    gpu: str | None = Field(
        None,
        min_length=1,
        description="the name of the card, such as H100 or A100, which sets its speed and memory (default: that of "
        "the visible GPUs, else H100)",
    )
    gpu_memory_gb: float | None = Field(
        None, gt=0, description="GiB of memory per GPU (default: that of the visible GPUs, else 80)"
    )
    host_memory_gb: float | None = Field(
        None, gt=0, description="GiB of CPU memory per node (default: this node's; with --gpus, not checked)"
    )


@dataclass(frozen=True)
class ParallelDims:
    """The trainer's parallel sizes. The data-parallel size is the number of ranks divided by `replica_ranks`."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1  # adds no ranks: it splits the experts over the ranks of a pipeline stage

    @classmethod
    def given(cls, settings: ParallelSettings) -> "ParallelDims":
        """Return the sizes in the settings, with 1 for each size that is unset."""
        return cls(
            settings.tensor_model_parallel_size or 1,
            settings.pipeline_model_parallel_size or 1,
            settings.context_parallel_size or 1,
            settings.expert_model_parallel_size or 1,
        )

    @property
    def replica_ranks(self) -> int:
        return self.tp * self.cp * self.pp

    def divides(self, ranks: int) -> bool:
        """Return whether this layout can run on that many ranks."""
        return ranks % self.replica_ranks == ranks % (self.ep * self.pp) == 0

    def in_words(self, ranks: int, after_tp: str = "") -> str:
        """Return a description such as "TP 2 x PP 2 x DP 4"."""
        context = f" x CP {self.cp}" if self.cp > 1 else ""
        experts = f", EP {self.ep}" if self.ep > 1 else ""
        return f"TP {self.tp}{after_tp}{context} x PP {self.pp} x DP {ranks // self.replica_ranks}{experts}"


class ServerSettings(SettingsGroup):
    """Rollout server connection (for --vllm_mode server; the API key is read from VLLM_API_KEY)"""

    vllm_server_host: str = Field(LOOPBACK, min_length=1, description="the host on which `hybrid-grpo rollout` runs")
    vllm_server_port: int = Field(USUAL_PORT, ge=1, le=65535, description="the server's port")
    vllm_server_timeout: float = Field(900.0, gt=0, description="seconds to wait for the server to start")
    vllm_server_step_timeout: float = Field(
        40.0, gt=0, description="seconds that one step of the server's engine may take before it counts as hung"
    )


def api_key(given: SecretStr | None = None) -> str | None:
    """Return the server's API key, if any.

    A trainer has no flag for the key, since trackers record the command line.
    """
    key = os.environ.get(KEY_VARIABLE, "") if given is None else given.get_secret_value()
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise UserError(f"The key in {KEY_VARIABLE} or --api_key may hold only ASCII letters, digits and punctuation.")
    return key or None


class CompatibilitySettings(SettingsGroup):
    """Compatibility with ms-swift"""

    use_hf: bool = Field(
        True, description="has no effect: models and datasets always come from Hugging Face or a local path"
    )
    infer_backend: Literal["vllm", "transformers", "pt"] | None = Field(
        None, description="another way to set --use_vllm; pt means transformers"
    )
    dataloader_num_workers: int | None = Field(
        None, ge=0, description="has no effect: prompts are tokenized once, at start-up"
    )

    def use_vllm(self, given: bool | None) -> bool | None:
        """Return the value of --use_vllm after applying --infer_backend."""
        if self.infer_backend is None:
            return given
        if given not in (None, wanted := self.infer_backend == "vllm"):
            raise UserError(f"--infer_backend {self.infer_backend} contradicts --use_vllm. Give one of the two.")
        return wanted
