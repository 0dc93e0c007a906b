"""Chooses the layout and the memory settings, for training, evaluation or a server, and refuses what can't fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybrid_grpo.config.commands import RolloutSettings
from hybrid_grpo.config.engines import VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning import search
from hybrid_grpo.planning.defaults import prompt_limit
from hybrid_grpo.planning.explain import brief, refusal, why_the_cpu_optimizer
from hybrid_grpo.planning.hardware import GIB, Cluster, process_bytes, usable_bytes
from hybrid_grpo.planning.layouts import inside_a_node, sampler_sizes
from hybrid_grpo.planning.memory import Estimate, estimate
from hybrid_grpo.planning.reward_models import RewardModels
from hybrid_grpo.planning.rollout_memory import CPU_CACHE_BYTES, SamplerLoad
from hybrid_grpo.planning.step_time import Seconds, StepTime
from hybrid_grpo.planning.workload import ITEMSIZES, Workload, bytes_of

WORTH_A_LOWER_SHARE = 1.15  # the speed-up for which --vllm_gpu_memory_utilization is lowered
RUNNERS_UP = 3
FEW_SEQUENCES = 16  # the planned --vllm_max_num_seqs of a job that has no room for the logits of more
SERVER_GPU_UTILIZATION = 0.9  # the rest is for receiving weights


@dataclass(frozen=True)
class Plan:
    """The layout and memory settings that were chosen for a training run, with their memory estimate."""

    work: Workload
    estimate: Estimate  # if nothing fits, the estimate of the layout that comes closest
    fits: bool
    share_lowered_from: float | None = None
    positions: int | None = None  # the model's max_position_embeddings

    @property
    def flags(self) -> dict[str, Any]:
        """The chosen flags. With all of these given, the planner has nothing left to choose."""
        sampler, flags = self.work.settings.sampler, dict[str, Any](self.estimate.arrangement.flags)
        if sampler.vllm_gpu_memory_utilization:
            flags["vllm_gpu_memory_utilization"] = sampler.vllm_gpu_memory_utilization
        elif sampler.use_vllm and not sampler.uses_server:
            flags["vllm_kv_cache_gb"] = sampler.vllm_kv_cache_gb or self.estimate.kv_cache / GIB
        if sampler.use_vllm and not sampler.uses_server:
            flags["vllm_max_num_seqs"] = self.work.sampler.max_num_seqs(self.estimate.arrangement.sampler_tp)
        return flags

    @property
    def settings(self) -> Settings:
        """The settings with the chosen flags filled in."""
        settings, found = self.work.settings, self.estimate
        longest = self.work.sampler.max_model_len(found.arrangement.sampler_tp, found.kv_cache, self.positions)
        return settings.changed(**self.flags, vllm_max_model_len=longest if settings.sampler.use_vllm else None)

    @property
    def seconds(self) -> Seconds:
        """The estimated time of a step on GPUs."""
        return StepTime(self.work).of(self.estimate.arrangement, self.estimate.kv_cache)

    def runners_up(self) -> list["Plan"]:
        """Return the plans of the next best layouts that agree with the given flags and fit on the GPUs."""
        work = replace(self.work, sequence_limit=VLLM_MAX_SEQUENCES)  # as in the search that chose this plan
        return [_plan_of(work, choice) for choice in search.ranked(work, 1 + RUNNERS_UP)[1:]]

    @property
    def lines(self) -> list[tuple[str, str]]:
        """The plan's (label, text) lines for the start-up summary."""
        return brief(self.work, self.estimate, self.flags)

    @property
    def notices(self) -> list[str]:
        """What to tell the user if this plan is used."""
        asked, way = self.work.settings, self.estimate.arrangement
        notices = []
        if asked.parallel.sequence_parallel and not way.sequence_parallel:
            notices.append("--sequence_parallel has no effect without --tensor_model_parallel_size over 1.")
        if way.shared and asked.memory.sleep_level:
            notices.append(f"The weights are shared, so --sleep_level {way.sleep_level} releases only the KV cache.")
        if way.shared and asked.memory.offload_model:
            reference = ", and keeps the reference on the host" if self.work.has_reference else ""
            cause = "A server samples" if way.remote else "The weights are shared"
            notices.append(f"{cause}, so --offload_model releases only the gradients{reference}.")
        for kind, size in (("A tensor", way.tp), ("An expert", way.ep), ("vLLM's tensor", way.sampler_tp)):
            if self.work.cluster.on_gpu and not self.work.cluster.in_a_node(size):
                notices.append(f"{kind}-parallel group spans nodes, so every layer waits for the network.")
        if self.fits and way.offload_optimizer and asked.memory.offload_optimizer is None:
            notices.append(why_the_cpu_optimizer(self.work, self.estimate))
        if self.share_lowered_from:
            notices.append(
                f"--vllm_gpu_memory_utilization {self.share_lowered_from:g} leaves the trainer too little, so vLLM "
                f"takes {asked.sampler.vllm_gpu_memory_utilization:g}. --vllm_kv_cache_gb is never lowered."
            )
        if not self.fits and not asked.memory.check_memory:
            notices.append("--check_memory false: the plan says that this job won't fit, and it runs all the same.")
        elif not self.fits:
            notices.append("The plan says that this job won't fit, but it has run so on such machines, and resumes.")
        return notices


def plan_run(
    settings: Settings,
    spec: ModelSpec,
    cluster: Cluster,
    prompt_tokens: int,
    *,
    mean_prompt_tokens: int | None = None,
    positions: int | None = None,
    has_run: bool = False,
    hub_commits: Mapping[str, str] | None = None,
) -> Plan:
    """Return the plan, or raise UserError if the job doesn't fit. `settings` come from `fill_defaults`.

    `prompt_tokens` is the longest prompt's length, and `positions` the model's limit. A job that `has_run` with these
    flags on such machines is not refused for its size, since an earlier release may have planned it by other figures.
    """
    plan = best_effort(settings, spec, cluster, prompt_tokens, hub_commits, mean_prompt_tokens)
    must_fit = settings.memory.check_memory and not has_run
    # With --vllm_gpu_memory_utilization, vLLM measures the cache itself and the plan's size is only an estimate.
    cache_size_is_known = not (cluster.on_gpu and settings.sampler.vllm_gpu_memory_utilization)
    cache_is_too_small = cache_size_is_known and not search.holds_a_sequence(plan.work, plan.estimate)
    if not plan.fits and (must_fit or cache_is_too_small):
        raise UserError(refusal(plan.work, plan.estimate))
    return replace(plan, positions=positions)


def best_effort(
    settings: Settings,
    spec: ModelSpec,
    cluster: Cluster,
    prompt_tokens: int,
    hub_commits: Mapping[str, str] | None = None,
    mean_prompt_tokens: int | None = None,
) -> Plan:
    """Return the best plan that fits, or else the plan that comes closest."""
    rewards = RewardModels.sized(
        settings.rewards.reward_model if cluster.on_gpu else (), settings.rewards.trust_remote_code, hub_commits
    )
    work = Workload(settings, spec, cluster, prompt_tokens, rewards, mean_prompt_tokens=mean_prompt_tokens)
    if not cluster.on_gpu:
        found = search.plain(work)
        return _with_more_sequences(Plan(work, found, search.holds_a_sequence(work, found)))
    chosen = search.best(work)
    if lower := _with_a_lower_share(work, chosen):
        return lower
    if not chosen and (with_few := search.best(few := replace(work, sequence_limit=FEW_SEQUENCES))):
        return _plan_of(few, with_few)
    return _plan_of(work, chosen) if chosen else Plan(work, search.leanest(work), fits=False)


def _plan_of(work: Workload, choice: search.Choice) -> Plan:
    return _with_more_sequences(Plan(work, choice.estimate, search.fits_host(work, choice.estimate)))


def _with_more_sequences(plan: Plan) -> Plan:
    """Return the plan with a higher --vllm_max_num_seqs, if its layout has room for those sequences at full length."""
    way = plan.estimate.arrangement
    for limit in plan.work.sampler.higher_limits(way.sampler_tp):
        work = replace(plan.work, sequence_limit=limit)
        found = estimate(work, way)
        has_room = not work.cluster.on_gpu or search.fits_gpus(work, found)
        if has_room and found.kv_cache >= work.sampler.batch_cache(way.sampler_tp):
            return replace(plan, work=work, estimate=found)
    return plan


def _with_a_lower_share(work: Workload, chosen: search.Choice | None) -> Plan | None:
    """Return a plan with a lower --vllm_gpu_memory_utilization, if that allows a much better layout.

    The values in other trainers' guides assume that vLLM has its own GPU, or a second copy of the weights.
    """

    def with_share(share: float | None) -> Workload:
        return replace(work, settings=work.settings.changed(vllm_gpu_memory_utilization=share))

    asked = work.settings.sampler.vllm_gpu_memory_utilization
    if not asked or work.settings.sampler.uses_server or not (unlimited := search.best(with_share(None))):
        return None
    free = unlimited.estimate
    own = work.sampler.own_bytes(free.arrangement.sampler_tp, free.phases["sampling"].sampler_weights)
    share = 100 * (own + free.kv_cache) // work.cluster.gpu_bytes / 100
    if not 0 < share < asked or not (found := search.best(lower := with_share(share))):
        return None
    if chosen and chosen.cost <= WORTH_A_LOWER_SHARE * found.cost:
        return None
    return replace(_plan_of(lower, found), share_lowered_from=asked)


def plan_sampler(
    load: SamplerLoad,
    spec: ModelSpec,
    reward_models: Sequence[str] = (),
    trust_remote_code: bool = False,
    positions: int | None = None,
) -> SamplerSettings:
    """Plan a sampler without a trainer. `load.settings` come from `fill_sampler_defaults`.

    Chooses the smallest TP size whose KV cache holds half the batch, or else the largest TP size.
    """
    settings, cluster = load.settings, load.cluster
    if not settings.use_vllm:
        return settings
    rewards = RewardModels.sized(reward_models if cluster.on_gpu else (), trust_remote_code)
    reward_bytes = load.itemsize * (rewards.parameters + rewards.scoring(load.sequence_tokens))
    given = settings.vllm_tensor_parallel_size
    sizes = [given] if given else inside_a_node(sampler_sizes(load.spec), cluster) if cluster.on_gpu else [1]

    def own_room_and_cache(load: SamplerLoad, tp: int) -> tuple[int, int, int]:
        own = load.own_bytes(tp, bytes_of(spec, load.itemsize).on_sampler(tp))
        room = usable_bytes(cluster) - process_bytes(cluster) - load.communication(tp) - reward_bytes - own
        return own, room, load.cache(tp, room, own)

    for tp in sizes:
        own, room, cache = own_room_and_cache(load, tp)
        if room >= max(cache, load.batch_cache(tp) // 2):
            break
    if cache < load.least_cache(tp) or (cluster.on_gpu and room < load.least_cache(tp)):
        raise UserError(
            f"At --vllm_tensor_parallel_size {tp}, vLLM needs {own / GIB:.1f} GiB per rank, and is left too small a KV "
            f"cache for one sequence ({load.least_cache(tp) / GIB:.3g} GiB). Split it over more GPUs, and raise or "
            "leave out --vllm_kv_cache_gb and --vllm_gpu_memory_utilization."
        )
    for limit in load.higher_limits(tp):
        larger = replace(load, sequence_limit=limit)
        _, room, larger_cache = own_room_and_cache(larger, tp)
        if larger_cache >= larger.batch_cache(tp) and (room >= larger_cache or not cluster.on_gpu):
            load, cache = larger, larger_cache
            break
    return settings.model_copy(
        update={
            "vllm_max_num_seqs": load.max_num_seqs(tp),
            "vllm_tensor_parallel_size": tp,
            "vllm_kv_cache_gb": None if settings.vllm_gpu_memory_utilization else cache / GIB,
            "vllm_max_model_len": load.max_model_len(tp, cache, positions),
        }
    )


def plan_server_cache(settings: RolloutSettings, source: ModelSource, cluster: Cluster) -> SamplerSettings:
    """Size a rollout server's KV cache. Without --vllm_max_model_len, vLLM later fits that length to the cache."""
    sampler, spec, itemsize = settings.sampler, source.spec, ITEMSIZES[str(settings.torch_dtype)]
    sequences = sampler.vllm_max_num_seqs or VLLM_MAX_SEQUENCES  # a server knows no batch
    sampler = sampler.changed(vllm_max_num_seqs=sequences)
    longest = prompt_limit(source.config.max_position_embeddings, sampler, 1, None) + 1
    if cluster.on_gpu:
        if not (sampler.vllm_kv_cache_gb or sampler.vllm_gpu_memory_utilization):
            sampler = sampler.changed(vllm_gpu_memory_utilization=SERVER_GPU_UTILIZATION)
        if not settings.dry_run:  # raises if the weights leave no room for even the shortest sequence
            load = SamplerLoad(sampler, spec, cluster, itemsize, 1, 1, 1, 1, settings.vllm_max_lora_rank > 0)
            plan_sampler(load, source.spec)
    elif not sampler.vllm_kv_cache_gb:
        load = SamplerLoad(sampler, spec, cluster, itemsize, 0, longest, sequences, 1)
        least = load.least_cache(sampler.tp_size) if sampler.vllm_max_model_len else 0
        cache = max(min(load.batch_cache(sampler.tp_size), CPU_CACHE_BYTES), least)
        sampler = sampler.changed(vllm_kv_cache_gb=cache / GIB)
    return sampler
