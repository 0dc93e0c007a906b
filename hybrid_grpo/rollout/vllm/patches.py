"""Changes to vLLM's private code, for experts and for log-probabilities. Read them at each vLLM upgrade."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.distributed.aux_output_connector import worker as connector
from vllm.model_executor.layers.fused_moe.oracle import unquantized

from hybrid_grpo.models.spec import ModelSpec


def expert_arguments(spec: ModelSpec, tp_size: int, on_gpu: bool) -> dict[str, Any]:
    """Return vLLM's arguments for a model with experts, and patch vLLM to respect them.

    vLLM's expert parallelism gives each TP rank consecutive whole experts, as the trainer's does. It needs no
    all-to-all: every rank has all tokens, and TP's all-reduce adds the experts' outputs.
    On a GPU, only the Triton backend leaves the weights in place. The others swap, interleave or pad their rows.
    """
    if spec.experts is None:
        return {}
    arguments: dict[str, Any] = {"enable_expert_parallel": tp_size > 1 and spec.experts.whole_in_vllm(tp_size)}
    if on_gpu:
        heed_moe_backend()
        arguments["moe_backend"] = "triton"
    return arguments


def heed_moe_backend() -> None:
    """Make vLLM respect `moe_backend`. Call it in each process that builds the model.

    With LoRA on Blackwell, vLLM asks this private function first.
    """
    unquantized._trtllm_bf16_lora_supported = lambda moe_config: False


def keep_routes_on_every_rank() -> None:
    """Make every TP worker keep the routed experts, and not only the first.

    In the trainer's ranks each worker has its own scheduler, which demands its requests' routes. Relies on the
    connector using `get_tp_group` only to ask whether it is the worker that keeps them.
    """
    connector.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)


def temper_raw_logprobs(sampler: Any) -> None:
    """Make vLLM report log-probabilities at the request's temperature and over the full vocabulary.

    Its `raw_logprobs` ignore the temperature, and its `processed_logprobs` are renormalised after top-k and top-p. So
    this divides the raw logits by the temperature after the token is sampled. `sampler` is the model runner's.

    Relies on what the GPU and CPU runners' samplers have in common: `__call__` passes the logits to `self.sample`,
    which scales and truncates only a copy, and then takes the raw log-probabilities from the tensor that it passed.
    """
    sample, states = sampler.sample, sampler.sampling_states

    def sample_then_temper(
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        *args: object,
        **kwargs: object,
    ) -> object:
        sampled = sample(logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, *args, **kwargs)
        states.apply_temperature(logits, expanded_idx_mapping, idx_mapping_np)
        return sampled

    sampler.sample = sample_then_temper
