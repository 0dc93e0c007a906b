"""Checks the algorithm's flags against each other, and fills in their defaults."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from hybrid_grpo.algorithm.advantages import ESTIMATORS
from hybrid_grpo.algorithm.importance import CORRECTIONS
from hybrid_grpo.algorithm.losses import LOSS_TYPES
from hybrid_grpo.algorithm.schedule import (
    batches_per_generation,
    optimizer_steps_per_generation,
    prompts_per_generation,
    prompts_per_step,
    requested_batch_size,
    sft_examples_per_step,
)
from hybrid_grpo.config.algorithm import BatchSettings, LossSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError, did_you_mean, notify_no_effect

FLAGS = (*BatchSettings.model_fields, *LossSettings.model_fields)

type UnusedFlags = Iterator[tuple[Collection[str], str]]  # flags that a run doesn't read, and why


def resolve_algorithm(asked: Settings, processes: int) -> Settings:
    """Check the batch and loss flags, and fill in their defaults. No size in the result depends on `processes`."""
    batch, loss = asked.batch, asked.loss
    _check(loss)
    estimator, term = ESTIMATORS[loss.advantage_estimator], LOSS_TYPES[loss.loss_type].policy_term
    kl_in_reward = estimator.kl_in_reward if loss.kl_in_reward is None else loss.kl_in_reward
    values: dict[str, Any] = {
        "global_batch_size": prompts_per_step(batch, processes) * batch.num_generations,
        "generation_batch_size": prompts_per_generation(batch, processes) * batch.num_generations,
        "scale_rewards": loss.scale_rewards or estimator.scale_rewards,
        "kl_in_reward": kl_in_reward and loss.beta > 0,
    }
    if batch.partial_rollouts:
        values["partial_rollouts"] = _check_partial_rollouts(asked, processes)
    if loss.epsilon_high is None and "epsilon_high" in term.flags:
        values["epsilon_high"] = term.default_epsilon_high or loss.epsilon
    if batch.chord_sft_dataset:
        values["chord_sft_global_batch_size"] = sft_examples_per_step(batch, processes)
    given = {name for group in (batch, loss, asked.optimizer) for name in _given(group)}
    for flags, reason in chain(_unused_flags(asked, values["kl_in_reward"]), _overridden_sizes(batch, processes)):
        notify_no_effect([name for name in flags if name in given], reason)
    return asked.changed(**values)


def describe_algorithm(asked: BatchSettings, chosen: Settings, processes: int) -> list[tuple[str, str]]:
    """Return the (label, text) lines of the start-up summary that describe the batch and the loss."""
    loss, term = chosen.loss, LOSS_TYPES[chosen.loss.loss_type].policy_term
    bounds = "ratios in [{:g}, {:g}]".format(*term.bounds(loss))
    kl = f"beta {loss.beta:g}" + (" in the reward" if loss.kl_in_reward else "")
    advantages = f"{loss.advantage_estimator} advantages with scale_rewards {loss.scale_rewards}"
    lines = [
        ("batch", _step_arithmetic(asked, processes)),
        ("rollout", _generation_arithmetic(asked, processes)),
        ("loss", f"{loss.loss_type}, {loss.importance_sampling_level} {bounds}, {kl}; {advantages}"),
    ]
    if asked.chord_sft_dataset:
        mu = f"mu from {loss.chord_mu_peak:g} to {loss.chord_mu_valley:g} over {loss.chord_mu_decay_steps} steps"
        lines.append(("chord", f"{sft_examples_per_step(asked, processes)} supervised rows a step, {mu}"))
    return lines


def max_carried_age(batch: BatchSettings, processes: int) -> int:
    """Return how many optimizer steps old a token may be in a rollout, and still wait for the next generation.

    That generation's last update comes two generations' steps later, less one.
    """
    return batch.max_staleness - (2 * optimizer_steps_per_generation(batch, processes) - 1)


def _check_partial_rollouts(asked: Settings, processes: int) -> bool:
    """Refuse what --partial_rollouts can't work with, and return whether --max_staleness lets it carry anything."""
    batch, steps = asked.batch, optimizer_steps_per_generation(asked.batch, processes)
    if asked.episodes.name:
        raise UserError(
            f"--partial_rollouts can't pause the episodes of the {asked.episodes.subject}, because a checkpoint can't "
            "hold the state of your code. Leave --partial_rollouts out."
        )
    if batch.async_generate:
        raise UserError("--partial_rollouts can't be combined with --async_generate. Leave one of the two out.")
    advice = f"To carry completions, give --max_staleness {2 * steps - 1} or more"
    if batch.max_staleness < steps - 1:
        raise UserError(
            f"--max_staleness {batch.max_staleness} can't be kept, because each generation is trained on for {steps} "
            f"steps. {advice}, or lower --num_iterations or --steps_per_generation."
        )
    if max_carried_age(batch, processes) < 0:
        notify_no_effect(["partial_rollouts"], f"with --max_staleness {batch.max_staleness}. {advice}")
        return False
    return True


def _check(loss: LossSettings) -> None:
    _check_name("loss_type", loss.loss_type, LOSS_TYPES)
    _check_name("advantage_estimator", loss.advantage_estimator, ESTIMATORS)
    _check_name("rollout_importance_sampling_mode", loss.rollout_importance_sampling_mode, CORRECTIONS)
    if loss.scale_rewards == "gdpo" and loss.advantage_estimator != "grpo":
        raise UserError(
            f"--scale_rewards gdpo has a baseline of its own, so it can't take that of --advantage_estimator "
            f"{loss.advantage_estimator}. Leave one of the two out."
        )
    if loss.scale_rewards == "gdpo" and loss.kl_in_reward:
        raise UserError(
            "--scale_rewards gdpo works on each reward function and not on their sum, which is what --kl_in_reward "
            "changes. Leave one of the two out."
        )
    if loss.delta and loss.delta < 1:
        raise UserError(
            f"--delta {loss.delta:g} is the cap on the ratio itself, and under 1 it takes the gradient from every good "
            "completion. Give a value over 1 + --epsilon_high, such as 1.5."
        )
    if loss.rollout_importance_sampling_floor > loss.rollout_importance_sampling_threshold:
        raise UserError(
            "--rollout_importance_sampling_floor is over --rollout_importance_sampling_threshold. Lower it."
        )


def _check_name(flag: str, name: str | None, table: Collection[str]) -> None:
    if name is not None and name not in table:
        raise UserError(f"--{flag} {name} is unknown.{did_you_mean(name, table)} Use one of: {', '.join(table)}.")


def _given(group: SettingsGroup) -> set[str]:
    """Return the flags that the user set. An args.json lists every flag, so there only non-default values count."""
    is_record = all(name in group.model_fields_set for name, value in group if value is not None)
    return {name for name, value in group.model_dump(exclude_unset=True, exclude_defaults=is_record).items() if value}


def _unused_flags(settings: Settings, kl_in_reward: bool) -> UnusedFlags:
    """Yield the algorithm's flags that this run doesn't read, with the reason."""
    batch, loss, optimizer = settings.batch, settings.loss, settings.optimizer
    tuning = {flag for loss_type in LOSS_TYPES.values() for flag in loss_type.policy_term.flags}
    yield sorted(tuning - set(LOSS_TYPES[loss.loss_type].policy_term.flags)), f"on --loss_type {loss.loss_type}"
    if not loss.beta:
        yield ["kl_in_reward", "use_bias_correction_kl"], "with --beta 0"
    if kl_in_reward:
        yield ["use_bias_correction_kl"], "with --kl_in_reward true"
    if loss.scale_rewards != "gdpo":
        yield ["gdpo_epsilon"], "without --scale_rewards gdpo"
    if not loss.rollout_importance_sampling_mode:
        yield [name for name in FLAGS if name.startswith("rollout_")], "without --rollout_importance_sampling_mode"
    elif batch.async_generate or batch.partial_rollouts:
        flag = "--async_generate" if batch.async_generate else "--partial_rollouts"
        yield ["rollout_importance_sampling_mode"], f"with {flag}, whose ratios are to the sampler already"
    if not batch.partial_rollouts and batch.max_staleness != BatchSettings.model_fields["max_staleness"].default:
        yield ["max_staleness"], "without --partial_rollouts true"
    if not batch.dynamic_sample:
        yield ["max_resample_times"], "without --dynamic_sample true"
    if batch.max_steps:
        yield ["num_train_epochs"], "beside --max_steps"
    if not batch.chord_sft_dataset:
        yield [name for name in FLAGS if name.startswith("chord_")], "without --chord_sft_dataset"
    if optimizer.lr_scheduler_type != "cosine_with_min_lr":
        yield ["min_lr", "min_lr_rate"], "without --lr_scheduler_type cosine_with_min_lr"
    if optimizer.lr_scheduler_type == "constant":
        yield ["warmup_ratio", "warmup_steps"], "on a constant schedule: use constant_with_warmup"
    elif optimizer.warmup_steps:
        yield ["warmup_ratio"], "beside --warmup_steps"


def _overridden_sizes(batch: BatchSettings, processes: int) -> UnusedFlags:
    """Yield the flags that an explicit batch size overrides.

    Only if they disagree, because a resume and an args.json give both a size and the flags that it came from.
    """
    for flag, size, others in (
        ("global_batch_size", prompts_per_step, ["per_device_train_batch_size", "gradient_accumulation_steps"]),
        ("generation_batch_size", batches_per_generation, ["steps_per_generation"]),
        ("chord_sft_global_batch_size", sft_examples_per_step, ["chord_sft_per_device_train_batch_size"]),
    ):
        if size(batch, processes) != size(batch.model_copy(update={flag: None}), processes):
            yield others, f"on the size, which --{flag} sets to {getattr(batch, flag)}"


def _step_arithmetic(asked: BatchSettings, processes: int) -> str:
    requested, prompts = requested_batch_size(asked, processes), prompts_per_step(asked, processes)
    text = f"{requested} completions a step"
    if asked.global_batch_size is None:
        factors = f"{asked.per_device_train_batch_size} per device x {asked.gradient_accumulation_steps} accumulated"
        text = f"{factors} x {processes} processes = {text}"
    if requested % asked.num_generations:
        text += f", rounded up to {prompts * asked.num_generations}"
    return f"{text}: {prompts} prompts x {asked.num_generations}"


def _generation_arithmetic(asked: BatchSettings, processes: int) -> str:
    batches, accumulated = batches_per_generation(asked, processes), asked.gradient_accumulation_steps
    completions = prompts_per_generation(asked, processes) * asked.num_generations
    text = f"{completions} completions at once"
    if asked.generation_batch_size not in (None, completions):
        text += f" ({asked.generation_batch_size}, rounded up to whole steps)"
    elif asked.steps_per_generation and not asked.generation_batch_size:
        rounded = ", rounded up to whole steps" if asked.steps_per_generation % accumulated else ""
        text += f" ({asked.steps_per_generation} per generation / {accumulated} accumulated{rounded})"
    if asked.async_generate:
        text += ", one update ahead"
    if asked.partial_rollouts and max_carried_age(asked, processes) >= 0:
        text += f", the first to finish of {2 * completions} and at most {asked.max_staleness} steps stale"
    steps = batches * asked.num_iterations
    return (
        f"{text}, for {steps} steps with num_iterations {asked.num_iterations}" if steps > 1 else f"{text}, for 1 step"
    )
