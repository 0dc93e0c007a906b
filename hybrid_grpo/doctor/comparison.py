"""How far a tiny run is from plain transformers and autograd on the CPU, or from another run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from hybrid_grpo.reporting.run_folder import LOG

SAMPLER, NORM, UPDATE = "sampler's log-probabilities", "gradient norm", "update"
LIMITS = {"float32": {SAMPLER: 1e-3, NORM: 1e-3, UPDATE: 2e-3}, "bfloat16": {SAMPLER: 0.3, NORM: 0.05, UPDATE: 0.2}}


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def against_transformers(run: Path) -> dict[str, float]:
    """Trains again on the logged completions. For full, on-policy runs of the `grpo` loss with a constant rate."""
    args, completions = json.loads((run / "args.json").read_text()), read_lines(run / "completions.jsonl")
    policy, reference = _start(args), _start(args).requires_grad_(False)
    betas = args["adam_beta1"], args["adam_beta2"]
    adam = torch.optim.Adam(policy.parameters(), args["learning_rate"], betas, args["adam_epsilon"])
    errors: dict[str, list[float]] = {SAMPLER: [], NORM: [], UPDATE: []}
    for step, line in enumerate(read_lines(run / LOG), start=1):
        rows = [row for row in completions if row["step"] == step]
        adam.zero_grad()
        for row in rows:
            logprobs = _logprobs(policy, row, args["temperature"])
            drift = _logprobs(reference, row, args["temperature"]) - logprobs
            losses = args["beta"] * (drift.exp() - drift - 1) - row["advantage"] * logprobs
            (losses.mean() / len(rows)).backward()
            errors[SAMPLER].append((logprobs - torch.tensor(row["rollout_logprobs"])).abs().max().item())
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), args["max_grad_norm"])
        adam.step()
        errors[NORM].append((line["grad_norm"] / norm - 1).abs().item())
        errors[UPDATE].append(_update_error(reference.state_dict(), policy.state_dict(), _weights(run, step)))
    return {name: torch.tensor(values).max().item() for name, values in errors.items()}  # torch's max keeps a NaN


def against_run(run: Path, other: Path) -> dict[str, float]:
    """Of the first step, whose completions are the same whichever layers then train on them."""
    start = _start(json.loads((other / "args.json").read_text())).state_dict()
    norm, expected = (read_lines(each / LOG)[0]["grad_norm"] for each in (run, other))
    return {NORM: abs(norm / expected - 1), UPDATE: _update_error(start, _weights(other, 1), _weights(run, 1))}


def _start(args: Mapping[str, Any]) -> Any:
    """Rounded as the run rounded it."""
    return AutoModelForCausalLM.from_pretrained(
        args["model"], dtype=args["torch_dtype"], trust_remote_code=False
    ).float()


def _weights(run: Path, step: int) -> dict[str, Tensor]:
    """The float32 masters where there are any, since a small update is lost in bfloat16."""
    checkpoint = run / f"checkpoint-{step}"
    files = list(checkpoint.glob("training_state/master/*.safetensors")) or checkpoint.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def _logprobs(model: Any, row: Mapping[str, Any], temperature: float) -> Tensor:
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return torch.log_softmax(logits / temperature, dim=-1)[range(len(completion)), completion]


def _update_error(start: Mapping[str, Tensor], expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> float:
    """The worst tensor's distance, as a share of how far it should have moved, allowing for float32's rounding."""
    errors = [
        (actual[name] - tensor).norm() / ((tensor - start[name]).norm() + 1e-4 * tensor.norm())
        for name, tensor in expected.items()
    ]
    return torch.stack(errors).max().item()
