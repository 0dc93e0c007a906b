"""Trains again on a run's logged completions with plain transformers and autograd, and compares every step.

It shares no code with the trainer.
"""

import copy
import json
import math
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, get_scheduler

from tests.support.command import read_lines
from tests.support.fp8 import PROJECTION, round_rows, widened_tensors


def load(folder, quant_method=None):
    """Loads the class that the model was published as. FP8 weights are widened to float32."""
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    if vars(config).pop("quantization_config", None):
        model_class, tensors = type(auto.from_config(config)), widened_tensors(Path(folder))
        return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
    model = auto.from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if quant_method and PROJECTION.search(name):
            weight.data = round_rows(weight.data)
    return model


def load_base(args):
    return load(args["model"], args.get("quant_method"))


def load_checkpoint(args, folder):
    if args["tuner_type"] == "lora":
        return PeftModel.from_pretrained(load_base(args), folder, is_trainable=True).eval()
    return load(folder)


def load_start(args, run):
    """The policy before step 1. While B is 0, A has no gradient, so the first checkpoint holds the A that was drawn."""
    if args["tuner_type"] != "lora":
        return load(args["model"])
    if args.get("adapters"):
        return load_checkpoint(args, args["adapters"])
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


@torch.no_grad()
def measure(model, row, args):
    ids = row["completion_ids"]
    return chosen(distributions(model, row["prompt_ids"], ids, args["temperature"]), ids)


def backpropagate(policy, reference, rows, args, scale=1.0):
    """The gradient of one batch, on-policy unless its rows have "old". Returns the loss and, by name, token values."""
    args = {"loss_type": "grpo", "epsilon": 0.2, "epsilon_high": 0.2} | args
    masks = [_mask(row, args) for row in rows]
    total, per_token = 0.0, defaultdict(list)
    for row, mask in zip(rows, masks, strict=True):
        if not mask.any():
            continue
        everything = distributions(policy, row["prompt_ids"], row["completion_ids"], args["temperature"])
        logprobs = chosen(everything, row["completion_ids"])[mask]
        old = row["old"][mask] if "old" in row else logprobs.detach()
        losses, clipped = _policy_losses(logprobs, old, row["advantage"], args)
        if args.get("rollout_importance_sampling_mode"):
            losses = losses * _rollout_weights(old - torch.tensor(row["rollout_logprobs"])[mask], args)
        kl = _kl(logprobs, old, measure(reference, row, args)[mask], args)
        if not args.get("kl_in_reward"):
            losses = losses + args["beta"] * kl
        loss = scale * losses.sum() / _divisor(mask, masks, args)
        entropy, bonus = -(everything.exp() * everything).sum(-1)[mask], args.get("entropy_coef", 0)
        loss = loss - scale * bonus * entropy.sum() / sum(each.sum() for each in masks)
        loss.backward()
        total += loss.item()
        if not (row["advantage"] or bonus) and (not args["beta"] or args.get("kl_in_reward")):  # the trainer skips it
            entropy = -torch.tensor(row["rollout_logprobs"])[mask]
        for name, values in {"kl": kl, "entropy": entropy, "clipped": clipped, "change": logprobs - old}.items():
            per_token[name] += values.float().tolist()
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
    log = [line for line in read_lines(run / "logging.jsonl") if "grad_norm" in line]
    completions = read_lines(run / "completions.jsonl")
    assert [line["step"] for line in log] == list(range(1, args["max_steps"] + 1))
    assert any(row["advantage"] for row in completions), "the run learnt nothing, so it shows nothing"
    start, policy = load_start(args, run), load_start(args, run)
    reference = load(args["ref_model"]) if args["ref_model"] else load_base(args)
    if args.get("ref_adapters"):
        reference = PeftModel.from_pretrained(reference, args["ref_adapters"])
    optimizer = _adamw(policy, args)
    warmup = args["warmup_steps"] or math.ceil(args["warmup_ratio"] * len(log))
    minimum = {name: args[name] for name in ("min_lr", "min_lr_rate") if args.get(name) is not None}
    schedule = get_scheduler(args["lr_scheduler_type"], optimizer, warmup, len(log), minimum)
    lifetime = args["generation_batch_size"] // args["global_batch_size"] * args["num_iterations"]
    generations = defaultdict(list)  # by the steps done before their first
    for row in completions:
        generations[(row["step"] - 1) // lifetime * lifetime].append(row)

    def sampled_at(first):
        return max(first - 1, 0) if args.get("async_generate") else first

    versions = {}  # the policy after each number of steps
    for done, line in enumerate(log):
        versions[done] = copy.deepcopy(policy) if args.get("partial_rollouts") else policy
        for first, generation in generations.items():
            if sampled_at(first) == done:
                _check_generation(generation, versions, reference, args)
        rows = [row for row in completions if line["step"] in row.get("steps", [row["step"]])]
        assert len(rows) == args["global_batch_size"]
        if args.get("partial_rollouts"):
            assert all(0 <= done - row["policy_version"] <= args["max_staleness"] for row in rows)
        else:
            assert {row["policy_version"] for row in rows} == {sampled_at(done - done % lifetime)}

        optimizer.zero_grad(set_to_none=False)
        mu = _mu(done, args)
        loss, tokens = backpropagate(policy, reference, rows, args, 1 - mu)
        if mu:
            loss += _backpropagate_supervised(policy, mu, args)
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), args["max_grad_norm"] or math.inf)
        assert line["loss"] == pytest.approx(loss, abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-3, abs=1e-6)
        assert line["learning_rate"] == pytest.approx(schedule.get_last_lr()[0])
        if tokens:
            _check_metrics(line, rows, tokens, args)

        optimizer.step()
        schedule.step()
        errors = update_errors(start, policy, load_checkpoint(args, run / f"checkpoint-{line['step']}"))
        assert {name: error for name, error in errors.items() if not error < 2e-3} == {}


def _adamw(model, args):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, vectors = [p for p in trained if p.ndim > 1], [p for p in trained if p.ndim == 1]
    for parameter in matrices + vectors:
        parameter.grad = torch.zeros_like(parameter)  # a step with every token masked still counts for Adam
    groups = [{"params": matrices, "weight_decay": args["weight_decay"]}, {"params": vectors, "weight_decay": 0.0}]
    betas = (args["adam_beta1"], args["adam_beta2"])
    return torch.optim.AdamW(groups, args["learning_rate"], betas, args["adam_epsilon"])


def _check_generation(rows, versions, reference, args):
    """`versions` has the weights that sampled the rows. Gives each row its "old" and "drift"."""
    for row in rows:
        row["old"] = torch.empty(len(row["completion_ids"]))
        for first, version in row.get("policy_versions") or [(0, row["policy_version"])]:
            row["old"][first:] = measure(versions[version], row, args)[first:]
        written = _mask(row, args) if "messages" in row else slice(None)  # an episode's tool text has no KL
        drift = (row["old"] - measure(reference, row, args))[written] if args["kl_in_reward"] else torch.zeros(())
        row["drift"] = drift.sum().item()
        mask = _mask(row, args)
        torch.testing.assert_close(torch.tensor(row["rollout_logprobs"])[mask], row["old"][mask], atol=1e-3, rtol=0)
    size = args["num_generations"]
    groups = torch.tensor([row["group"] for row in rows]).view(-1, size)
    assert (groups == groups[:, :1]).all() and len(groups.unique()) == len(groups)
    if len(rows) == args["generation_batch_size"]:  # else the run ended before it had logged them all
        tolerance = 2e-3 if args["kl_in_reward"] else 1e-6
        assert [row["advantage"] for row in rows] == pytest.approx(_advantages(rows, args).tolist(), abs=tolerance)


def _advantages(rows, args):
    def grouped(values):
        return torch.tensor(values, dtype=torch.float64).view(-1, size)

    size, estimator, scaling = args["num_generations"], args["advantage_estimator"], args["scale_rewards"]
    if scaling == "gdpo":
        offset, total = args["gdpo_epsilon"], 0
        for name, weight in zip(rows[0]["rewards"], args["reward_weights"], strict=True):
            values = grouped([row["rewards"][name] for row in rows])
            total += weight * (values - values.mean(1, keepdim=True)) / (values.std(1, keepdim=True) + offset)
        return ((total - total.mean()) / (total.std() + offset)).flatten()
    rewards = grouped([row["reward"] - args["beta"] * row["drift"] for row in rows])
    others = (rewards.sum(1, keepdim=True) - rewards) / (size - 1)
    centred = rewards - (others if estimator == "rloo" else rewards.mean(1, keepdim=True))
    spread_of = centred if estimator == "reinforce_plus_plus" else rewards
    divisor = {"group": spread_of.std(1, keepdim=True) + 1e-4, "batch": spread_of.std() + 1e-4, "none": 1}[scaling]
    return (centred / divisor).flatten()


def _check_metrics(line, rows, tokens, args):
    if args.get("async_generate") or args.get("partial_rollouts"):
        assert line["rollout/logprob_gap"] == pytest.approx(tokens["change"].abs().mean().item(), abs=1e-3)
    else:
        assert line["rollout/logprob_gap"] < 1e-3
    assert line["entropy"] == pytest.approx(tokens["entropy"].mean().item(), rel=1e-3)
    assert line["clip_ratio/region_mean"] == pytest.approx(tokens["clipped"].mean().item(), abs=1e-6)
    if args["kl_in_reward"]:
        assert line["kl"] == pytest.approx(sum(row["drift"] for row in rows) / len(rows), abs=1e-3)
    elif args["beta"]:
        assert line["kl"] == pytest.approx(tokens["kl"].mean().item(), rel=1e-2, abs=1e-6)


def _mask(row, args):
    mask = torch.tensor(row.get("loss_mask") or [1] * len(row["completion_ids"]), dtype=torch.bool)
    if args.get("overlong_filter") and row["finish_reason"] == "length":
        return torch.zeros_like(mask)
    return mask


def _divisor(mask, masks, args):
    if args["loss_type"] in ("grpo", "sapo"):
        return mask.sum() * len(masks)
    if args["loss_type"] == "dr_grpo":
        return args["max_completion_length"] * len(masks)
    return sum(each.sum() for each in masks)


def _policy_losses(logprobs, old, advantage, args):
    """And whether each token counts as clipped."""
    level, change = args.get("importance_sampling_level", "token"), logprobs - old
    if level == "sequence":
        change = change.mean().expand(len(change))
    elif level == "sequence_token":
        change = change.mean().detach() + logprobs - logprobs.detach()
    ratio, high = change.exp(), args["epsilon_high"]
    if args["loss_type"] == "sapo":
        tau = args["tau_pos"] if advantage > 0 else args["tau_neg"]
        return -advantage * torch.sigmoid(tau * (ratio - 1)) * 4 / tau, torch.zeros_like(ratio)
    if args["loss_type"] == "cispo":
        cap = high if high >= 1 else 1 + high
        return -advantage * ratio.detach().clamp(max=cap) * logprobs, (ratio > cap) & (advantage > 0)
    if advantage >= 0:
        ceiling = min(1 + high, args.get("delta") or math.inf)
        return -advantage * ratio.clamp(max=ceiling), (ratio > 1 + high) & (advantage > 0)
    ceiling = None if args.get("delta") is None else max(args["delta"], 1 + high)  # under 1 + high, the clip wins
    return -advantage * ratio.clamp(1 - args["epsilon"], ceiling), ratio < 1 - args["epsilon"]


def _rollout_weights(gap, args):
    mode, limit = args["rollout_importance_sampling_mode"], args["rollout_importance_sampling_threshold"]
    token, mean, product = gap.exp(), gap.mean().exp(), gap.sum().exp()
    return {
        "token_truncate": token.clamp(max=limit),
        "token_mask": token * (token <= limit),
        "sequence_truncate": mean.clamp(max=limit),
        "sequence_mask": token * (mean <= limit),
        "sequence_product_truncate": product.clamp(max=limit),
        "sequence_product_mask": product * (product <= limit),
    }[mode]


def _kl(logprobs, old, anchor, args):
    kl = torch.exp(anchor - logprobs) - (anchor - logprobs) - 1
    return kl * torch.exp(logprobs - old) if args.get("use_bias_correction_kl") else kl.clamp(max=10)


def _mu(done, args):
    if not args["chord_sft_dataset"]:
        return 0.0
    peak, valley, warmup = args["chord_mu_peak"], args["chord_mu_valley"], args["chord_mu_warmup_steps"]
    if done < warmup:
        return peak * done / warmup
    return (
        valley + (peak - valley) * math.cos(math.pi / 2 * min((done - warmup) / args["chord_mu_decay_steps"], 1)) ** 2
    )


def _backpropagate_supervised(policy, mu, args):
    """For one file of "prompt" and "response" rows that a step takes whole, and the tiny models' template."""
    rows = read_lines(Path(*args["chord_sft_dataset"]))
    assert len(rows) == args["chord_sft_global_batch_size"]
    tokenizer, losses = AutoTokenizer.from_pretrained(args["model"]), []
    for row in rows:
        prompt = tokenizer.encode(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        ids = tokenizer.encode(f"{row['response']}<|im_end|>")
        logprobs = chosen(distributions(policy, prompt, ids, 1.0), ids)
        p = logprobs.detach().exp()
        losses.append(-logprobs * (p * (1 - p) if args["chord_enable_phi_function"] else 1))
    loss = mu * torch.cat(losses).mean()
    loss.backward()
    return loss.item()
