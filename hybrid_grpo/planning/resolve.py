"""Resolves the flags as typed into a complete configuration, for training, evaluation or a rollout server.

Every default that depends on another flag, the model, the data or the hardware is applied from here, in this order:

    lengths of episodes and rewards -> batch sizes and loss -> dtype and sampler -> evaluation -> data -> memory plan

Flags that can't work raise UserError, and flags without effect get a notice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Protocol

from hybrid_grpo.algorithm.schedule import interval_steps, total_steps
from hybrid_grpo.algorithm.validate import resolve_algorithm
from hybrid_grpo.config.commands import EvalSettings, RolloutSettings
from hybrid_grpo.config.engines import CompatibilitySettings, HardwareSettings
from hybrid_grpo.config.episodes import USUAL_TURNS
from hybrid_grpo.config.resolved import (
    ResolvedEvalSettings,
    ResolvedEvaluation,
    ResolvedRolloutSettings,
    ResolvedSettings,
)
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, notify, notify_no_effect
from hybrid_grpo.models.lora import SLOT_RANKS, Lora, slot_rank
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.defaults import (
    check_vllm_temperature,
    default_dtype,
    fill_defaults,
    fill_sampler_defaults,
    longest_completion,
    prompt_limit,
    uses_vllm,
)
from hybrid_grpo.planning.fp8 import resolve_fp8
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.layouts import may_split
from hybrid_grpo.planning.planner import Plan, plan_run, plan_sampler, plan_server_cache
from hybrid_grpo.planning.rollout_memory import SamplerLoad
from hybrid_grpo.planning.workload import ITEMSIZES
from hybrid_grpo.resharding.peft_io import AdapterFolder

HELD_OUT_SHARE = 0.01
ASSUMED_PROMPT_TOKENS = 2048  # for a plan that is made without the data
TRANSFORMERS_EVAL_BATCH = 64  # completions that `eval` samples at once without vLLM


class DataSizes(Protocol):
    """What the settings depend on in a job's data."""

    @property
    def prompt_limit(self) -> int: ...

    @property
    def longest_prompt(self) -> int: ...

    @property
    def mean_prompt(self) -> int: ...

    @property
    def train_rows(self) -> int: ...

    @property
    def validation_rows(self) -> int: ...


@dataclass(frozen=True)
class Resolution[Data]:
    settings: ResolvedSettings
    plan: Plan
    data: Data  # what `load_data` returned


def resolve[Data: DataSizes](
    asked: Settings,
    source: ModelSource,
    cluster: Cluster,
    load_data: Callable[[Settings], Data],
    *,
    has_eval_rows: bool = False,
    has_run: bool = False,
    hub_commits: Mapping[str, str] | None = None,
) -> Resolution[Data]:
    """Resolve the settings of a training run.

    `load_data` is called midway, because reading the data needs the length limits, and the memory plan needs the data.
    `has_eval_rows` says that the caller has validation rows in memory. See `plan_run` for `has_run`.
    """
    spec, positions = source.spec, source.config.max_position_embeddings
    settings = resolve_flags(asked, spec, positions, cluster, has_eval_rows=has_eval_rows)
    data = load_data(settings)
    steps = total_steps(settings.batch, cluster.ranks, data.train_rows)
    plan = plan_run(
        settings,
        spec,
        cluster,
        data.longest_prompt,
        mean_prompt_tokens=data.mean_prompt,
        positions=positions,
        has_run=has_run,
        hub_commits=hub_commits,
    )
    for notice in plan.notices:
        notify(notice)
    settings = plan.settings.changed(max_length=data.prompt_limit, max_steps=steps)
    settings = _resolve_intervals(settings, cluster.ranks, data.train_rows, steps)
    return Resolution(ResolvedSettings.of(settings), plan, data)


def resolve_flags(
    asked: Settings, spec: ModelSpec, positions: int, cluster: Cluster, *, has_eval_rows: bool = False
) -> Settings:
    """Run the steps of `resolve` that need no data. `positions` is the model's max_position_embeddings."""
    settings = _resolve_adapters(_resolve_common(asked, positions), spec)
    settings = resolve_fp8(settings, spec, vllm_on_gpu=cluster.on_gpu and uses_vllm(settings.sampler, cluster))
    settings = resolve_algorithm(settings, cluster.ranks)
    settings = settings.changed(reward_weights=asked.rewards.reward_weights or [1.0] * len(asked.rewards.names))
    settings = fill_defaults(settings, spec, cluster)
    settings = _resolve_eval_schedule(settings, has_eval_rows)
    _notify_about_training_flags(asked, settings)
    return settings


def resolve_without_data(asked: Settings, spec: ModelSpec, positions: int, cluster: Cluster) -> tuple[Settings, int]:
    """Return the result of `resolve_flags` and a prompt length to plan for, for `plan` and `doctor`."""
    asked = asked.changed(eval_pass_reward=None)  # these commands may have placeholders for the rewards
    settings = resolve_flags(asked, spec, positions, cluster)
    given = min(filter(None, [asked.data.max_length, asked.data.max_prompt_length]), default=None)
    completion, flag = longest_completion(settings)
    prompt_tokens = prompt_limit(positions, settings.sampler, completion, given or ASSUMED_PROMPT_TOKENS, flag)
    if prompt_tokens != given:
        notify(
            f"Planned for prompts of up to {prompt_tokens:,} tokens. --max_length sets that, as far as the completion "
            "leaves room; `train --dry_run true --gpus N` takes it from the data."
        )
    return settings, prompt_tokens


def resolve_eval[Data: DataSizes](
    asked: EvalSettings,
    source: ModelSource,
    cluster: Cluster,
    load_data: Callable[[EvalSettings], Data],
    *,
    has_rows: bool = False,
) -> tuple[ResolvedEvalSettings, Data]:
    """Resolve the settings of `hybrid-grpo eval`, and return them with the result of `load_data`.

    `has_rows` says that the caller has the rows in memory.
    """
    if asked.sampler.vllm_mode == "server":
        raise UserError("This version can't evaluate with --vllm_mode server. Leave that out.")
    if asked.evaluation.val_dataset:
        if asked.data.dataset or asked.evaluation.split_dataset_ratio:
            notify("--dataset and --split_dataset_ratio have no effect with --val_dataset.")
        asked = asked.changed(dataset=(), split_dataset_ratio=0)
    elif not (has_rows or (asked.data.dataset and asked.evaluation.split_dataset_ratio)):
        raise UserError("--val_dataset is required, or --dataset with the --split_dataset_ratio that a run held out.")

    spec, positions = source.spec, source.config.max_position_embeddings
    if length := asked.evaluation.eval_max_completion_length:
        asked = asked.changed(max_completion_length=length)
    settings = _resolve_evaluation(_resolve_common(asked, positions), asked.sampling.num_generations)
    evaluation = ResolvedEvaluation.of(settings.evaluation)
    dtype = default_dtype(asked.torch_dtype, cluster)
    sampler = fill_sampler_defaults(settings.sampler, evaluation.eval_temperature, spec, cluster, dtype)
    settings = settings.changed(**sampler.model_dump(), torch_dtype=dtype)
    _check_eval_sampler(settings)

    data = load_data(settings)
    at_once = evaluation.at_once(bool(sampler.use_vllm), TRANSFORMERS_EVAL_BATCH)
    load = SamplerLoad(
        sampler,
        spec,
        cluster,
        ITEMSIZES[dtype],
        prompt_tokens=data.longest_prompt,
        completion_tokens=settings.episodes.length(settings.sampling.max_completion_length),
        groups=min(data.validation_rows, ceil(at_once / evaluation.num_generations_eval) * cluster.ranks),
        group_size=evaluation.num_generations_eval,
    )
    rewards = settings.rewards
    sampler = plan_sampler(load, source.spec, rewards.reward_model, rewards.trust_remote_code, positions)
    return ResolvedEvalSettings.of(settings.changed(**sampler.model_dump())), data


def resolve_server(asked: RolloutSettings, source: ModelSource) -> ResolvedRolloutSettings:
    """Resolve the settings of a rollout server."""
    tp, gpus = asked.sampler.tp_size, gpu_count()
    if asked.compatibility.use_vllm(asked.sampler.use_vllm) is False:
        raise UserError("The server runs vLLM. Leave out --use_vllm false and --infer_backend, or set them to vLLM.")
    if 0 < gpus < tp and not asked.dry_run:
        raise UserError(
            f"--vllm_tensor_parallel_size {tp} needs {tp} GPUs, and {gpus} are visible. Lower it, or widen "
            "CUDA_VISIBLE_DEVICES."
        )
    if asked.vllm_max_lora_rank > SLOT_RANKS[-1]:
        raise UserError(f"--vllm_max_lora_rank is above {SLOT_RANKS[-1]}, the most that vLLM serves. Lower it.")

    cluster = Cluster.of(HardwareSettings.model_validate({}), tp, tp, dry_run=False)
    sampler = asked.sampler.changed(use_vllm=True, vllm_mode="colocate", vllm_device=None, vllm_tensor_parallel_size=tp)
    dtype = default_dtype(asked.torch_dtype, cluster)
    sampler = fill_sampler_defaults(sampler, 1.0, source.spec, cluster, dtype)
    has_lora = asked.vllm_max_lora_rank > 0 and not (cluster.on_gpu and dtype == "float32")  # no such GPU kernels
    lora_rank = slot_rank(asked.vllm_max_lora_rank) if has_lora else 0
    settings = asked.changed(**sampler.model_dump(), torch_dtype=dtype, vllm_max_lora_rank=lora_rank)
    settings = settings.changed(**plan_server_cache(settings, source, cluster).model_dump())

    if gpus > tp:
        notify(f"The server uses {tp} of the {gpus} visible GPUs; --vllm_tensor_parallel_size sets that.")
    if asked.sampler.vllm_device is not None:
        notify("--vllm_device has no effect on a server: CUDA_VISIBLE_DEVICES chooses its GPUs.")
    _notify_about_swift_flags(asked.compatibility)
    return ResolvedRolloutSettings.of(settings)


def _resolve_common[S: (Settings, EvalSettings)](asked: S, positions: int) -> S:
    """Apply --infer_backend, and fill in the length limits of episodes and of the length-based rewards."""
    settings = asked.changed(
        use_vllm=asked.compatibility.use_vllm(asked.sampler.use_vllm),
        max_episode_length=_episode_length(asked, positions),
    )
    if not asked.episodes.name:
        notify_no_effect(asked.episodes.non_default_flags(), "without --multi_turn_scheduler or --environment")
    _notify_about_swift_flags(asked.compatibility)
    generated_tokens = settings.episodes.written_length(settings.sampling.max_completion_length)
    return settings.changed(**settings.rewards.chosen(generated_tokens))


def _resolve_adapters(settings: Settings, spec: ModelSpec) -> Settings:
    """Take the rank, the scale and the target modules from --adapters."""
    if settings.model.adapters is None:
        return settings
    if settings.model.tuner_type != "lora":
        raise UserError(
            "--adapters continues to train an adapter, so it needs --tuner_type lora. To train all weights, merge it "
            "with `hybrid-grpo convert ADAPTER NEW_FOLDER --merge_lora true`, and give the result as --model."
        )
    lora, _ = AdapterFolder.named("--adapters", settings.model.adapters).open(spec)
    taken: dict[str, object] = {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "use_rslora": lora.rslora}
    if lora.modules != Lora.on(spec, lora.rank, lora.alpha, settings.model.target_modules).modules:
        taken["target_modules"] = tuple(lora.projections)
    for flag in settings.model.non_default_flags():
        if taken.get(flag, value := getattr(settings.model, flag)) != value:
            notify(f"--{flag} has no effect: --adapters has {taken[flag]}.")
    return settings.changed(**taken)


def _episode_length(asked: Settings | EvalSettings, positions: int) -> int | None:
    """Return the value of --max_episode_length, with its default if the job has episodes that need one."""
    episodes = asked.episodes
    if episodes.name is None:
        return episodes.max_episode_length
    if episodes.completion_length_limit_scope == "total":
        if episodes.max_episode_length:
            raise UserError(
                "With --completion_length_limit_scope total, --max_completion_length is the episode's limit. "
                "Leave out --max_episode_length."
            )
        return None
    turn_tokens = asked.sampling.max_completion_length
    turns_and_replies = 2 * (episodes.max_turns or USUAL_TURNS) - 1
    half_the_context = (asked.sampler.vllm_max_model_len or positions) // 2
    return episodes.max_episode_length or max(min(turns_and_replies * turn_tokens, half_the_context), turn_tokens)


def _resolve_eval_schedule(settings: Settings, has_eval_rows: bool) -> Settings:
    """Decide whether a training run evaluates, on which rows, and how often."""
    evaluation, schedule = settings.evaluation, settings.eval_schedule
    ratio = evaluation.split_dataset_ratio
    if schedule.eval_strategy == "no" and not schedule.eval_on_start:
        given = [name for name in (*evaluation.non_default_flags(), "eval_steps") if settings.flat()[name]]
        notify_no_effect(given, "with --eval_strategy no")
        return settings.changed(val_dataset=(), split_dataset_ratio=0, eval_steps=None, eval_max_completion_length=None)
    if evaluation.val_dataset or has_eval_rows:
        if ratio:
            notify("--split_dataset_ratio has no effect with --val_dataset: no row is held out.")
        ratio = 0
    elif schedule.eval_steps or schedule.eval_strategy or schedule.eval_on_start:
        if ratio == 0:
            raise UserError("--split_dataset_ratio 0 leaves no rows to evaluate on. Raise it, or give --val_dataset.")
        ratio = ratio or HELD_OUT_SHARE
    elif not ratio:
        unused = [name for name in evaluation.non_default_flags() if name != "split_dataset_ratio"]
        notify_no_effect(unused, "without --val_dataset or --eval_steps")
        return settings.changed(eval_max_completion_length=None, eval_pass_reward=None)
    settings = _resolve_evaluation(settings, settings.batch.num_generations)
    _check_eval_sampler(settings)
    if settings.episodes.name and evaluation.eval_max_completion_length:
        raise UserError(
            "--eval_max_completion_length is for single completions: evaluated episodes have the limits of the "
            "trained ones. Leave it out, or run `hybrid-grpo eval` with other limits."
        )
    if not (schedule.eval_steps or schedule.eval_strategy) and settings.output.save_strategy == "epoch":
        settings = settings.changed(eval_strategy="epoch")
    return settings.changed(split_dataset_ratio=ratio, eval_steps=schedule.eval_steps or settings.output.save_steps)


def _resolve_intervals(settings: Settings, ranks: int, train_rows: int, steps: int) -> Settings:
    """Turn the intervals of saving, logging and evaluation into numbers of steps."""
    epoch_steps = total_steps(settings.batch.changed(num_train_epochs=1, max_steps=None), ranks, train_rows)
    output, schedule = settings.output, settings.eval_schedule
    intervals = {
        "save_steps": (output.save_steps, output.save_strategy),
        "logging_steps": (output.logging_steps, output.logging_strategy),
        "eval_steps": (schedule.eval_steps, schedule.eval_strategy),
    }
    for flag, (interval, strategy) in intervals.items():
        if interval:
            settings = settings.changed(**{flag: interval_steps(interval, strategy, epoch_steps, steps)})
    return settings


def _resolve_evaluation[S: (Settings, EvalSettings)](settings: S, num_generations: int) -> S:
    """Fill in how validation rows are sampled and judged. The defaults follow the training flags."""
    evaluation, rewards = settings.evaluation, settings.rewards.names
    temperature = settings.sampling.temperature if evaluation.eval_temperature is None else evaluation.eval_temperature
    if temperature == 0 and evaluation.num_generations_eval not in (None, 1):
        raise UserError(
            f"--num_generations_eval {evaluation.num_generations_eval} would repeat one greedy completion. "
            "Leave it out, or raise --eval_temperature."
        )
    return settings.changed(
        num_generations_eval=evaluation.num_generations_eval or (num_generations if temperature else 1),
        eval_temperature=temperature,
        eval_pass_reward=evaluation.eval_pass_reward or ("accuracy" if "accuracy" in rewards else None),
    )


def _check_eval_sampler(settings: Settings | EvalSettings) -> None:
    if settings.sampler.use_vllm:
        check_vllm_temperature("eval_temperature", ResolvedEvaluation.of(settings.evaluation).eval_temperature)
        if settings.evaluation.per_device_eval_batch_size:
            notify("--per_device_eval_batch_size has no effect: vLLM samples as many at once as its cache holds.")


def _notify_about_training_flags(asked: Settings, settings: Settings) -> None:
    given = {name for _, group in asked for name in group.non_default_flags()}
    for flags, reason in _unused_flags(asked, settings):
        notify_no_effect([name for name in flags if name in given], reason)
    if settings.batch.async_generate and not settings.sampler.uses_server:
        notify("--async_generate saves no time without a server: add --vllm_mode server or --vllm_device auto.")
    if stage := asked.parallel.deepspeed:
        model = "the planner may split the model" if may_split(asked) else "the planner keeps the model whole"
        place = ", on the host" if stage.endswith("_offload") else ""
        notify(f"--deepspeed {stage} means Megatron's distributed optimizer{place}; {model}.")
    if asked.parallel.ds3_gather_for_generation is not None:
        notify("--ds3_gather_for_generation has no effect: --vllm_tensor_parallel_size splits the sampler.")


def _unused_flags(asked: Settings, settings: Settings) -> Iterator[tuple[Sequence[str], str]]:
    """Yield the flags that this run doesn't read, with the reason. `algorithm.validate` lists those of the loss."""
    if settings.model.tuner_type == "full":
        yield ["lora_rank", "lora_alpha", "use_rslora", "lora_dropout", "target_modules"], "with --tuner_type full"
    if settings.model.tuner_type == "full" or asked.parallel.sequence_parallel is False:
        yield ["tp_comm_overlap"], "without LoRA and sequence parallelism"
    if not settings.loss.beta:
        yield ["ref_model", "ref_adapters"], "with --beta 0"
    if asked.memory.sleep_level and not settings.sampler.use_vllm:
        yield ["sleep_level"], "without --use_vllm true"
    if asked.memory.sleep_level and settings.sampler.uses_server:
        yield ["sleep_level"], "with a server, which has GPUs of its own"
    if not settings.sampler.uses_server:
        yield asked.server.non_default_flags(), "without --vllm_mode server"


def _notify_about_swift_flags(settings: CompatibilitySettings) -> None:
    if not settings.use_hf:
        notify("--use_hf false has no effect: ModelScope is not read, only Hugging Face and paths.")
