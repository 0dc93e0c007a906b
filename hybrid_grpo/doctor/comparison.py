"""Measures how far a trial run is from plain transformers and autograd in float32, or from another run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.models.fp8 import FP8, QUANTIZED_MODULE
from hybrid_grpo.models.lora import LANGUAGE_MODEL, PEFT_PREFIX, factor_name
from hybrid_grpo.models.spec import ModelSpec, parameter_count
from hybrid_grpo.reporting.run_folder import LOG
from hybrid_grpo.resharding.peft_io import ADAPTER_FILE
from hybrid_grpo.resharding.safetensors_io import StoredTensor, WeightFiles, stored_tensors, tensors_in

SAMPLER, SAMPLER_MEAN, MISSED = "worst log-probability", "mean log-probability", "update missed by the sampler"
NORM, UPDATE = "gradient norm", "update"
LIMITS = {
    "float32": {SAMPLER: 1e-3, SAMPLER_MEAN: 1e-4, MISSED: 1e-3, NORM: 1e-3, UPDATE: 2e-3},
    "bfloat16": {SAMPLER: 0.3, SAMPLER_MEAN: 0.05, MISSED: 0.1, NORM: 0.05, UPDATE: 0.2},
}
# Rounding sends some tokens to another expert than float32 does.
BFLOAT16_EXPERT_LIMITS = {SAMPLER: 2.0, SAMPLER_MEAN: 0.1, MISSED: 0.3, NORM: 0.1, UPDATE: 0.5}
# vLLM's GPU kernels round the activations to FP8, and transformers doesn't.
FP8_SAMPLER_LIMITS = {SAMPLER: 2.0, SAMPLER_MEAN: 0.2, MISSED: 0.3}
COMPARED_STEPS = 2  # the second samples from updated weights, and has a KL term and a gradient for LoRA's A
BATCH_TOKENS = 1024
LARGEST_KL = 10  # of a token, as in the trainer's loss
CPU = torch.device("cpu")

type Row = Mapping[str, Any]  # a line of completions.jsonl


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def limits_for(run: Path) -> dict[str, float]:
    """Return the largest errors that are acceptable for the run's dtype and model."""
    args = _args(run)
    has_experts = _spec(args).experts is not None
    if args["torch_dtype"] == "float32":
        return LIMITS["float32"]
    limits = BFLOAT16_EXPERT_LIMITS if has_experts else LIMITS["bfloat16"]
    return limits | FP8_SAMPLER_LIMITS if args["quant_method"] and args["use_vllm"] else limits


def comparison_bytes(spec: ModelSpec, tuner_type: str) -> int:
    """Estimate the memory of `against_transformers`: weights, activations, and any gradients and Adam moments."""
    largest = spec.vocab * spec.hidden
    weights = parameter_count(spec)
    per_token = sum(12 * spec.hidden + 4 * layer.mlp.active_width for layer in spec.layers) + 3 * spec.vocab
    activations = BATCH_TOKENS * per_token
    return 4 * (activations + (4 * weights + 3 * largest if tuner_type == "full" else weights))


def against_transformers(run: Path, device: torch.device = CPU) -> dict[str, float]:
    """Train again on the completions of the first steps, and return the errors that `LIMITS` names.

    For on-policy runs of the `grpo` loss with a constant rate and no weight decay. A LoRA run needs checkpoint-1.
    """
    args, completions = _args(run), read_lines(run / "completions.jsonl")
    log, model = read_lines(run / LOG)[:COMPARED_STEPS], _load_model(args, device)
    steps = [list(_batches([row for row in completions if row["step"] == line["step"]])) for line in log]
    with torch.no_grad():  # before any update, so that the KL term needs no second model
        references = [[_logprobs(model, batch, args["temperature"]) for batch in batches] for batches in steps]
    start = _start_weights(run)
    if args["tuner_type"] == "lora":
        trained = _add_adapters(model, start, args)
    else:
        parameters = {name.replace(LANGUAGE_MODEL, "model."): tensor for name, tensor in model.named_parameters()}
        trained = {name: parameters[name] for name in start}
    betas = args["adam_beta1"], args["adam_beta2"]
    adam = torch.optim.Adam(trained.values(), args["learning_rate"], betas, args["adam_epsilon"], foreach=False)
    gaps, moves, norm_errors, update_errors = [], [], [], []
    for line, batches, step_references in zip(log, steps, references, strict=True):
        for batch, batch_references in zip(batches, step_references, strict=True):
            loss = torch.zeros((), device=device)
            policy = _logprobs(model, batch, args["temperature"])
            for row, logprobs, reference in zip(batch, policy, batch_references, strict=True):
                drift = reference - logprobs
                kl = (drift.exp() - drift - 1).clamp(max=LARGEST_KL)
                gaps.append(torch.tensor(row["rollout_logprobs"]) - logprobs.detach().cpu())
                weights = row["advantage"] * _importance_weights(gaps[-1], args).to(device)
                loss = loss + (args["beta"] * kl - weights * logprobs).mean() / args["global_batch_size"]
                moves.append(drift.detach().cpu())
            loss.backward()
        norm = torch.stack([_norm(tensor.grad) for tensor in trained.values() if tensor.grad is not None]).norm()
        nn.utils.clip_grads_with_norm_(trained.values(), args["max_grad_norm"], norm.float())
        adam.step()
        adam.zero_grad()
        norm_errors.append((float(line["grad_norm"] or "nan") / norm.item()) - 1)
        if line is log[-1] or (run / f"checkpoint-{line['step']}").exists():
            saved = _saved_weights(run, line["step"])
            update_errors.append(_update_error(start, trained, saved))
            for name, tensor in trained.items():  # so that one step's error doesn't count in the next again
                tensor.data.copy_(saved[name].view_as(tensor))
            start = saved
    gap, move = torch.cat(gaps), torch.cat(moves)
    return {  # torch's max keeps a NaN
        SAMPLER: gap.abs().max().item(),
        SAMPLER_MEAN: gap.abs().mean().item(),
        # The gap's part in the direction of the starting weights: 1 for a sampler that never got the update.
        MISSED: (gap @ move / (move @ move)).abs().item(),
        NORM: torch.tensor(norm_errors).abs().max().item(),
        UPDATE: torch.tensor(update_errors).max().item(),
    }


def _importance_weights(gap: Tensor, args: Mapping[str, Any]) -> Tensor:
    """Return the weights of `token_truncate`, which is the default for an FP8 model, or ones for a run without it."""
    if args["rollout_importance_sampling_mode"] is None:
        return torch.ones_like(gap)
    return (-gap).exp().clamp(max=args["rollout_importance_sampling_threshold"])


def against_run(run: Path, other: Path) -> dict[str, float]:
    """Compare the first step, whose completions are the same whichever layers then train on them."""
    norm, expected = (read_lines(each / LOG)[0]["grad_norm"] for each in (run, other))
    update = _update_error(_start_weights(other), _saved_weights(other, 1), _saved_weights(run, 1))
    return {NORM: abs(norm / expected - 1), UPDATE: update}


class _StoredWeights(Mapping[str, Tensor]):
    """A run's tensors under transformers' names, which stack a layer's experts. Each is read when it is asked for."""

    def __init__(self, tensors: Mapping[str, StoredTensor], args: Mapping[str, Any], dtype: torch.dtype) -> None:
        """Values are rounded to `dtype`, and returned in float32."""
        stored, self._dtype = dict(tensors), dtype
        self._parts: dict[str, list[StoredTensor]] = {}
        for tensor in _spec(args).tensors:
            if tensor.expert is not None and tensor.name in stored:
                self._parts.setdefault(tensor.fused_name, []).append(stored.pop(tensor.name))
        self._parts |= {name: [tensor] for name, tensor in stored.items()}

    def __getitem__(self, name: str) -> Tensor:
        return torch.cat([part[(slice(None),)] for part in self._parts[name]]).to(self._dtype).float()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def _args(run: Path) -> dict[str, Any]:
    return json.loads((run / "args.json").read_text())


def _spec(args: Mapping[str, Any]) -> ModelSpec:
    return describe(read_config(Path(args["model"])))


def _start_weights(run: Path) -> Mapping[str, Tensor]:
    """Return the trained tensors before step 1. While B is 0, A has no gradient, so checkpoint-1 has the first A."""
    args = _args(run)
    if args["tuner_type"] == "lora":
        first = _saved_weights(run, 1)
        return {name: torch.zeros_like(tensor) if ".lora_B." in name else tensor for name, tensor in first.items()}
    files = WeightFiles.open(Path(args["model"]), _spec(args))
    return _StoredWeights(files.tensors, args, getattr(torch, args["torch_dtype"]))


def _saved_weights(run: Path, step: int) -> Mapping[str, Tensor]:
    """Return the float32 masters where there are any, since a small update is lost in bfloat16."""
    args, checkpoint = _args(run), run / f"checkpoint-{step}"
    if (masters := checkpoint / "training_state/master").exists():
        tensors = {tensor.name: tensor for tensor in tensors_in(masters)}
    elif args["tuner_type"] == "lora":
        tensors = {tensor.name: tensor for tensor in stored_tensors(checkpoint / ADAPTER_FILE)}
    else:
        tensors = dict(WeightFiles.open(checkpoint, _spec(args)).tensors)
    return _StoredWeights(tensors, args, torch.float32)


def _load_model(args: Mapping[str, Any], device: torch.device) -> Any:
    """Load the weights in float32, rounded as the run rounded them."""
    auto = AutoModelForImageTextToText if _spec(args).is_multimodal else AutoModelForCausalLM
    model = auto.from_pretrained(args["model"], dtype=args["torch_dtype"], trust_remote_code=False)
    model = model.to(device).float()
    for name, weight in model.named_parameters():
        if args["quant_method"] and QUANTIZED_MODULE.search(name.removesuffix(".weight")):
            largest = weight.data.abs().amax(-1, keepdim=True)
            scales = largest / torch.full_like(largest, torch.finfo(FP8).max)
            weight.data.copy_((weight.data / scales).to(FP8).float() * scales)
    return model


def _add_adapters(model: Any, start: Mapping[str, Tensor], args: Mapping[str, Any]) -> dict[str, Tensor]:
    """Freeze the model, make each adapted projection compute W x + scale * B A x, and return the factors."""

    def add(a: Tensor, b: Tensor, linear: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        scale = args["lora_alpha"] / args["lora_rank"] ** (0.5 if args["use_rslora"] else 1)
        return output + scale * F.linear(F.linear(inputs[0], a), b)

    model.requires_grad_(False)
    factors = {name: tensor.to(model.device, copy=True).requires_grad_() for name, tensor in start.items()}
    for module in {name.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for name in factors}:
        a, b = (factors[factor_name(module, factor)] for factor in "AB")
        model.get_submodule(module).register_forward_hook(partial(add, a, b))
    return factors


def _batches(rows: Sequence[Row]) -> Iterator[tuple[Row, ...]]:
    """Yield rows that have the same prompt, up to `BATCH_TOKENS` at a time."""
    for prompt, same in groupby(rows, lambda row: row["prompt_ids"]):
        group = list(same)
        longest = len(prompt) + max(len(row["completion_ids"]) for row in group)
        yield from batched(group, max(BATCH_TOKENS // longest, 1))


def _logprobs(model: Any, batch: Sequence[Row], temperature: float) -> list[Tensor]:
    """Return each row's completion log-probabilities. Padding is on the right, where no token attends to it."""
    completions = [row["completion_ids"] for row in batch]
    longest = max(map(len, completions))
    padded = [batch[0]["prompt_ids"] + ids + [0] * (longest - len(ids)) for ids in completions]
    tokens = torch.tensor(padded, device=model.device)
    logits = model(tokens[:, :-1], logits_to_keep=longest, use_cache=False).logits
    chosen = torch.log_softmax(logits / temperature, dim=-1).gather(-1, tokens[:, -longest:, None])[..., 0]
    return [values[: len(ids)] for values, ids in zip(chosen, completions, strict=True)]


@torch.no_grad()
def _update_error(start: Mapping[str, Tensor], expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> float:
    """Return the worst tensor's error, relative to how far it should have moved, allowing for float32 rounding."""
    errors = []
    for name, tensor in expected.items():
        distance, moved = (_norm(other[name].to(tensor.device).view_as(tensor) - tensor) for other in (actual, start))
        errors.append(distance / (moved + 1e-4 * _norm(tensor)))
    return torch.stack(errors).max().item()


def _norm(tensor: Tensor) -> Tensor:
    """Return the L2 norm, row by row first: on a CPU, torch's float32 norm of a large tensor loses digits."""
    return tensor.norm(dim=-1).double().norm()
