"""Refuses the flags and the GPUs that don't work with an FP8 model, and sets the default that it changes."""

import torch

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.models.fp8 import Fp8
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.cards import named_card

MIN_CAPABILITY = (8, 9)  # Ada and Hopper have the first FP8 tensor cores
DEFAULT_CORRECTION = "token_truncate"


def resolve_fp8(asked: Settings, spec: ModelSpec, vllm_on_gpu: bool) -> Settings:
    """Check the training flags against an FP8 model, and resolve --rollout_importance_sampling_mode."""
    mode = asked.loss.rollout_importance_sampling_mode
    if spec.quantization:
        _check_training(asked, spec.quantization)
    # With these two flags, the loss's ratios are to the sampler already.
    if spec.quantization and vllm_on_gpu and not (asked.batch.async_generate or asked.batch.partial_rollouts):
        if mode and mode.startswith("sequence_product"):
            notify(
                f"--rollout_importance_sampling_mode {mode} multiplies the ratios of a completion's tokens, and "
                "vLLM's FP8 rounding can bring that product near 0 for long completions. Prefer "
                f"{DEFAULT_CORRECTION} (in GRPOConfig, vllm_importance_sampling_mode)."
            )
        if mode is None:
            notify(
                f"--rollout_importance_sampling_mode is {DEFAULT_CORRECTION}, because vLLM's FP8 kernels also round "
                "the activations and the trainer doesn't. Pass none to turn it off."
            )
            return asked.changed(rollout_importance_sampling_mode=DEFAULT_CORRECTION)
    return asked.changed(rollout_importance_sampling_mode=None) if mode == "none" else asked


def check_vllm_fp8(quantization: Fp8, dtype: str, gpu: str | None) -> None:
    """Raise a UserError unless vLLM has kernels that read the FP8 weights as they are stored.

    The kernels are for the card that `gpu` names, or else for the visible GPUs.
    """
    if dtype == "float32":
        raise UserError(
            "vLLM's FP8 kernels for GPUs don't take float32. Pass --torch_dtype bfloat16, or --use_vllm false."
        )
    for name, (major, minor) in _capabilities(gpu).items():
        if (major, minor) < MIN_CAPABILITY:
            raise UserError(
                f"vLLM needs compute capability 8.9 or more for an FP8 model, and the {name} has "
                f"{major}.{minor}. There it has only kernels that repack the weights, which the trainer "
                f"could then neither share nor write. Pass --use_vllm false, or {_use_16_bits(quantization)}."
            )


def _capabilities(gpu: str | None) -> dict[str, tuple[int, int]]:
    if gpu:
        return {gpu: named_card(gpu).capability}
    visible = map(torch.cuda.get_device_properties, range(gpu_count()))
    return {card.name: (card.major, card.minor) for card in visible}


def _check_training(asked: Settings, quantization: Fp8) -> None:
    if asked.model.tuner_type != "lora":
        raise UserError(
            "FP8 weights are frozen, so they need --tuner_type lora. "
            f"To train all weights, {_use_16_bits(quantization)}."
        )
    if asked.parallel.transformer_impl != "local":
        raise UserError("Transformer Engine's layers can't hold frozen FP8 weights. Pass --transformer_impl local.")


def _use_16_bits(quantization: Fp8) -> str:
    return "give --model the unquantised model" if quantization.in_blocks else "leave out --quant_method"
