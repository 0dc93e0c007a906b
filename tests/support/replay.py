"""Trains again on a run's logged completions with plain transformers and autograd, and compares every step.

It shares no code with the trainer.
"""

import json
import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, get_scheduler

from tests.support.command import read_lines


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load_checkpoint(args, folder):
    if args["tuner_type"] == "lora":
        return PeftModel.from_pretrained(load(args["model"]), folder, is_trainable=True).eval()
    return load(folder)


def load_start(args, run):
    """The policy before step 1. While B is 0, A has no gradient, so the first checkpoint holds the A that was drawn."""
    if args["tuner_type"] != "lora":
        return load(args["model"])
    assert not args["weight_decay"], "weight decay moves A in the first step"
    policy = load_checkpoint(args, run / "checkpoint-1")
    for name, parameter in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    return policy


def distributions(model, prompt_ids, completion_ids, temperature):
    """Log-probabilities at each completion token's position, [tokens, vocabulary]."""
    logits = model(torch.tensor([[*prompt_ids, *completion_ids]])).logits[0]
    return torch.log_softmax(logits[len(prompt_ids) - 1 : -1] / temperature, dim=-1)


def chosen(logprobs, ids):
    return logprobs[range(len(ids)), list(ids)]


def backpropagate(policy, reference, rows, args):
    """The on-policy GRPO gradient of one batch. Returns the loss and, by name, values per token."""
    total, per_token = 0.0, {"logprob": [], "kl": [], "entropy": []}
    for row in rows:
        ids = row["completion_ids"]
        everything = distributions(policy, row["prompt_ids"], ids, args["temperature"])
        logprobs = chosen(everything, ids)
        with torch.no_grad():
            anchor = chosen(distributions(reference, row["prompt_ids"], ids, args["temperature"]), ids)
        kl = torch.clamp(torch.exp(anchor - logprobs) - (anchor - logprobs) - 1, max=10)
        loss = (args["beta"] * kl - row["advantage"] * torch.exp(logprobs - logprobs.detach())).mean() / len(rows)
        loss.backward()
        total += loss.item()
        per_token["logprob"] += logprobs.tolist()
        per_token["kl"] += kl.tolist()
        per_token["entropy"] += (-(everything.exp() * everything).sum(-1)).tolist()
    return total, {name: torch.tensor(values) for name, values in per_token.items()}


def update_errors(start, expected, actual):
    """By tensor, the distance from `expected` as a share of how far that moved, allowing for float32's rounding."""
    start, actual = start.state_dict(), actual.state_dict()
    return {
        name: ((actual[name] - tensor).norm() / ((tensor - start[name]).norm() + 1e-4 * tensor.norm() + 1e-12)).item()
        for name, tensor in expected.state_dict().items()
    }


def assert_replays(run):
    args = json.loads((run / "args.json").read_text())
    log, completions = read_lines(run / "logging.jsonl"), read_lines(run / "completions.jsonl")
    assert [line["step"] for line in log] == list(range(1, args["max_steps"] + 1))
    assert any(row["advantage"] for row in completions), "the run learnt nothing, so it shows nothing"
    start, policy = load_start(args, run), load_start(args, run)
    reference = load(args["ref_model"] or args["model"])
    optimizer = _adamw(policy, args)
    schedule = get_scheduler(args["lr_scheduler_type"], optimizer, math.ceil(args["warmup_ratio"] * len(log)), len(log))

    for line in log:
        rows = [row for row in completions if row["step"] == line["step"]]
        assert len(rows) == args["global_batch_size"]
        assert {row["policy_version"] for row in rows} == {line["step"] - 1}
        _assert_advantages(rows, args["num_generations"])

        optimizer.zero_grad()
        loss, tokens = backpropagate(policy, reference, rows, args)
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), args["max_grad_norm"] or math.inf)
        sampled = torch.tensor([value for row in rows for value in row["rollout_logprobs"]])
        torch.testing.assert_close(sampled, tokens["logprob"], atol=1e-3, rtol=0)
        assert line["rollout/logprob_gap"] < 1e-3
        assert line["loss"] == pytest.approx(loss, abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-3, abs=1e-6)
        assert line["entropy"] == pytest.approx(tokens["entropy"].mean().item(), rel=1e-3)
        assert line["learning_rate"] == pytest.approx(schedule.get_last_lr()[0])
        if args["beta"]:
            assert line["kl"] == pytest.approx(tokens["kl"].mean().item(), rel=1e-2, abs=1e-6)

        optimizer.step()
        schedule.step()
        errors = update_errors(start, policy, load_checkpoint(args, run / f"checkpoint-{line['step']}"))
        assert {name: error for name, error in errors.items() if not error < 2e-3} == {}


def _adamw(model, args):
    matrices, vectors = ([p for p in model.parameters() if p.requires_grad and p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": args["weight_decay"]}, {"params": vectors, "weight_decay": 0.0}]
    betas = (args["adam_beta1"], args["adam_beta2"])
    return torch.optim.AdamW(groups, args["learning_rate"], betas, args["adam_epsilon"])


def _assert_advantages(rows, group_size):
    for group in {row["group"] for row in rows}:
        members = [row for row in rows if row["group"] == group]
        assert len(members) == group_size
        rewards = torch.tensor([row["reward"] for row in members], dtype=torch.float64)
        expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        assert [row["advantage"] for row in members] == pytest.approx(expected.tolist(), abs=1e-8)
