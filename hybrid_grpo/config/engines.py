"""The settings that decide where and how fast the work runs, and never its result."""

import os
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, SecretStr

from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.errors import UserError

# Per step of vLLM. Its defaults follow the GPU's size, as if it were alone there; these bound its activations.
VLLM_MAX_SEQUENCES = 256
VLLM_MAX_BATCHED_TOKENS = 8192
# The prefix cache shares whole blocks. With vLLM's default of 64, a group would not share a short prompt at all.
VLLM_BLOCK_TOKENS = 16
VLLM_MAX_TEMPERATURE = 2.0  # its own limit


class SamplerSettings(SettingsGroup):
    """Sampler"""

    use_vllm: bool | None = Field(None, description="left out: vLLM on a GPU where it is installed, else transformers")
    vllm_mode: Literal["colocate", "server"] = Field(
        "colocate", description="colocate runs vLLM in every rank; server uses `hybrid-grpo rollout`"
    )
    vllm_device: str | None = Field(
        None, description="auto, cuda:N or cpu: start a server there; with no GPU left over, colocate"
    )
    vllm_tensor_parallel_size: int | None = Field(None, ge=1, description="ranks per sampler; left out: planned")
    vllm_gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="the largest share of a GPU for vLLM's own allocations; left out: planned"
    )
    vllm_kv_cache_gb: float | None = Field(None, gt=0, description="GiB of KV cache per rank; left out: planned")
    vllm_max_model_len: int | None = Field(
        None, ge=2, description="most tokens in a prompt and its completion; left out: what the data needs, rounded up"
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    router_replay: bool = Field(False, description="a mixture of experts trains with the experts that vLLM chose")
    sync_bucket_mb: float = Field(256.0, ge=0.001, description="MiB per rank for weights on their way between layouts")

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


class ParallelSettings(SettingsGroup):
    """Trainer layout (planned where left out; data parallelism is what remains)"""

    tensor_model_parallel_size: int | None = Field(None, ge=1, description="ranks that split each layer")
    pipeline_model_parallel_size: int | None = Field(None, ge=1, description="stages of layers")
    context_parallel_size: int | None = Field(None, ge=1, description="ranks that split each packed row's tokens")
    expert_model_parallel_size: int | None = Field(None, ge=1, description="ranks that split each layer's experts")
    sequence_parallel: bool | None = Field(None, description="split activations over the TP ranks")
    gradient_checkpointing: bool | None = Field(None, description="recompute each layer in the backward pass")
    micro_batch_tokens: int | None = Field(
        None, ge=1, description="most tokens in a micro-batch, which always has room for one prompt and completion"
    )
    transformer_impl: Literal["local", "transformer_engine"] = Field(
        "local", description="whose linears the layers use; transformer_engine has not run on hardware"
    )
    deepspeed: Literal["zero0", "zero1", "zero2", "zero3", "zero1_offload", "zero2_offload", "zero3_offload"] | None = (
        Field(None, description="below zero3 the planner keeps the model whole; _offload is --offload_optimizer true")
    )
    ds3_gather_for_generation: bool | None = Field(None, description="no effect: the sampler has a layout of its own")


class MemorySettings(SettingsGroup):
    """Taking turns on a GPU (planned where left out)"""

    sleep_level: int | None = Field(
        None,
        ge=0,
        le=2,
        description="while training, vLLM keeps all (0), moves its weights to the host (1) or drops them (2)",
    )
    offload_model: bool | None = Field(None, description="the trainer's weights and the reference wait on the host")
    offload_optimizer: bool | None = Field(None, description="master weights and Adam live and step on the host")
    check_memory: bool = Field(True, description="false runs the leanest layout even if the plan says it won't fit")


class HardwareSettings(SettingsGroup):
    """Hardware to plan for"""

    gpus: int | None = Field(None, ge=1, description="GPUs in the whole job, for a plan or a dry run made elsewhere")
    gpus_per_node: int | None = Field(None, ge=1, description="with --gpus; left out: 8, or --gpus if that is fewer")
    gpu_memory_gb: float | None = Field(None, gt=0, description="GiB per GPU; left out: the visible GPUs', else 80")
    host_memory_gb: float | None = Field(
        None, gt=0, description="GiB of RAM per node; left out: this node's, or with --gpus unchecked"
    )


ROWS_PER_STAGE = 4  # a pipeline needs several micro-batches per stage to keep busy


@dataclass(frozen=True)
class ParallelDims:
    """The trainer's parallel sizes. Data parallelism is what remains of the ranks."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1  # takes no ranks of its own: it divides the experts among a stage's

    @classmethod
    def given(cls, settings: ParallelSettings) -> "ParallelDims":
        """With 1 for each size that is left out."""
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
        return ranks % self.replica_ranks == ranks % (self.ep * self.pp) == 0

    def in_words(self, ranks: int, after_tp: str = "") -> str:
        context, experts = f" x CP {self.cp}" * (self.cp > 1), f", EP {self.ep}" * (self.ep > 1)
        return f"TP {self.tp}{after_tp}{context} x PP {self.pp} x DP {ranks // self.replica_ranks}{experts}"


LOOPBACK = "127.0.0.1"
USUAL_PORT = 8000
KEY_VARIABLE = "VLLM_API_KEY"


class ServerSettings(SettingsGroup):
    """Finding the server (--vllm_mode server; its key is taken from VLLM_API_KEY)"""

    vllm_server_host: str = Field(LOOPBACK, min_length=1, description="where `hybrid-grpo rollout` runs")
    vllm_server_port: int = Field(USUAL_PORT, ge=1, le=65535, description="its --port")
    vllm_server_timeout: float = Field(900.0, gt=0, description="seconds to wait for it to come up")
    vllm_server_step_timeout: float = Field(
        40.0, gt=0, description="seconds that one step of its engine may take before it counts as hung"
    )


def api_key(given: SecretStr | None = None) -> str | None:
    """A trainer has no flag for it, since trackers record the command line."""
    key = os.environ.get(KEY_VARIABLE, "") if given is None else given.get_secret_value()
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise UserError(f"The key in {KEY_VARIABLE} or --api_key may hold only ASCII letters, digits and punctuation.")
    return key or None


class CompatibilitySettings(SettingsGroup):
    """Taken from ms-swift"""

    use_hf: bool = Field(True, description="models and datasets come from Hugging Face or a path, even if false")
    infer_backend: Literal["vllm", "transformers", "pt"] | None = Field(
        None, description="another way to set --use_vllm; pt is transformers"
    )
    dataloader_num_workers: int | None = Field(
        None, ge=0, description="not needed: prompts are tokenized once, at start-up"
    )

    def use_vllm(self, given: bool | None) -> bool | None:
        """--use_vllm, or what --infer_backend says of it."""
        if self.infer_backend is None:
            return given
        if given not in (None, wanted := self.infer_backend == "vllm"):
            raise UserError(f"--infer_backend {self.infer_backend} contradicts --use_vllm. Give one of the two.")
        return wanted
