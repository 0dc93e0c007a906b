"""Keeps each scored group on one rank, its holder, and sends a sample's tokens to the ranks that compute on them.

Every rank has a record of every sample, with its rewards and a `Summary`, so all ranks reach the same advantages,
batches and micro-batches. Only the holder's record has the tokens, the texts and what the rewards logged.
A sample with no summary has no holder, and is whole on every rank. The samples that a checkpoint restores are such.

All ranks call the functions that take a `World` together.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from xxhash import xxh3_128_digest

from hybrid_grpo.arrays import Array, Remote
from hybrid_grpo.config.engines import VLLM_BLOCK_TOKENS
from hybrid_grpo.records import (
    Completion,
    Group,
    PromptKey,
    Sample,
    ScoredGroup,
    SFTExample,
    Summary,
    Trajectory,
)

if TYPE_CHECKING:  # `report` and `--help` import this module, and must not wait for torch
    from hybrid_grpo.distributed.world import World

# What the metrics read of a score's extras and of an episode's infos:
METRIC_EXTRAS = ("data_source",)
METRIC_INFOS = ("num_turns", "timed_out", "num_tool_calls", "num_tool_failures")


def distribute_groups(world: "World", own: Sequence[ScoredGroup]) -> list[ScoredGroup]:
    """Send this rank's groups to their holders, and return all ranks' groups in the order of their ids.

    The holders take turns, so that all ranks share the memory and the logging, however few of them score.
    """
    outgoing: list[list[ScoredGroup]] = [[] for _ in range(world.size)]
    for scored in own:
        holder = scored.group.id % world.size
        outgoing[holder].append(for_holder(scored, holder))
    outlines = world.gather([outline(scored) for scored in chain(*outgoing)])
    groups = {scored.group.id: scored for scored in chain(*outlines, *world.exchange(outgoing))}
    return [groups[group_id] for group_id in sorted(groups)]


def for_holder(scored: ScoredGroup, holder: int) -> ScoredGroup:
    """Return the group with its summaries, and without its dataset row, which only the rewards read."""
    group = scored.group
    summaries = summarize(group.prompt.ids, group.completions)
    completions = tuple(
        replace(completion, summary=summary, holder=holder)
        for completion, summary in zip(group.completions, summaries, strict=True)
    )
    return ScoredGroup(Group(group.id, replace(group.prompt, messages=(), columns={}), completions), scored.scores)


def outline(scored: ScoredGroup) -> ScoredGroup:
    """Return what the other ranks know of a holder's group. Its size doesn't depend on the group's tokens."""
    group = scored.group
    completions = tuple(map(_outline_completion, group.completions))
    scores = tuple(replace(score, extras=_select(score.extras, METRIC_EXTRAS)) for score in scored.scores)
    return ScoredGroup(Group(group.id, replace(group.prompt, text="", ids=()), completions), scores)


def summarize(prompt_ids: Sequence[int], completions: Sequence[Completion | SFTExample]) -> list[Summary]:
    """Return a summary of each of one prompt's completions."""
    prompt = PromptKey(len(prompt_ids), xxh3_128_digest(np.array(prompt_ids, np.int32)))
    routes = [routes_by_token(len(prompt_ids), each) for each in completions]
    shared = _count_shared_tokens([each[: len(prompt_ids)] for each in routes if each is not None])
    summaries = []
    for each, own_routes in zip(completions, routes, strict=True):
        targets = np.arange(len(each.ids)) if each.loss_mask is None else np.flatnonzero(each.loss_mask)
        logprob_sum = float(np.asarray(each.logprobs)[targets].sum()) if isinstance(each, Completion) else 0.0
        routed = None
        if own_routes is not None:
            routed = PromptKey(shared, prompt.digest + xxh3_128_digest(own_routes[:shared].tobytes()))
        summaries.append(Summary(prompt, routed, len(targets), int(targets[-1]) if len(targets) else 0, logprob_sum))
    return summaries


def summaries_of(examples: Sequence[Sample | SFTExample]) -> list[Summary]:
    """Return each example's summary. For an example that has no holder, it is computed here."""

    def stored(example: Sample | SFTExample) -> Summary | None:
        return example.completion.summary if isinstance(example, Sample) else None

    found: list[Summary] = []
    for prompt_ids, run in groupby(examples, key=lambda example: None if stored(example) else example.prompt_ids):
        if prompt_ids is None:
            found += filter(None, map(stored, run))
        else:
            found += summarize(prompt_ids, [completion_of(example) for example in run])
    return found


def completion_of(example: Sample | SFTExample) -> Completion | SFTExample:
    return example.completion if isinstance(example, Sample) else example


def routes_by_token(prompt_tokens: int, completion: Completion | SFTExample) -> np.ndarray | None:
    """Return the completion's routes as [tokens, bytes], or None."""
    if not isinstance(completion, Completion) or completion.routes is None:
        return None
    return np.frombuffer(completion.routes, np.uint8).reshape(prompt_tokens + len(completion.ids) - 1, -1)


def fetch_tokens[T](world: "World", examples: Sequence[T], wanted: Iterable[int], for_loss: bool = True) -> list[T]:
    """Return the examples, with the per-token values of those at the indices `wanted`, which differ between ranks.

    The log-probabilities, which are most of the bytes, are sent only `for_loss`.
    """
    found: list[Any] = list(examples)
    holders = [example.completion.holder if isinstance(example, Sample) else None for example in examples]
    if all(holder is None for holder in holders):
        return found
    requests: list[list[int]] = [[] for _ in range(world.size)]
    for index in wanted:
        if (holder := holders[index]) is not None:
            requests[holder].append(index)
    replies = [[tokens_of(found[index], for_loss) for index in indices] for indices in world.exchange(requests)]
    for index, sample in zip(chain(*requests), chain(*world.exchange(replies)), strict=True):
        if holders[index] != world.rank:
            found[index] = sample
    return found


def tokens_of(sample: Sample, for_loss: bool) -> Sample:
    """Return the part of a sample that a pass of the model needs."""
    if not for_loss:
        completion = replace(sample.completion, logprobs=Remote(len(sample.ids)))
        sample = replace(sample, completion=completion, old_logprobs=None, ref_logprobs=None)
    return replace(
        sample,
        prompt=replace(sample.prompt, text=""),
        completion=replace(sample.completion, text="", trajectory=None),
        score=replace(sample.score, extras={}),
    )


def store_logprobs(
    world: "World", samples: Sequence[Sample], computed: Mapping[int, Sequence[float]]
) -> list[Sequence[float]]:
    """Send the log-probabilities that this rank has `computed`, by index, to the samples' holders.

    Returns each sample's: as `Remote` except on its holder, and empty if no rank computed them.
    """
    for_all, outgoing = dict(computed), [dict[int, Sequence[float]]() for _ in range(world.size)]
    for index, values in computed.items():
        if (holder := samples[index].completion.holder) is not None:
            outgoing[holder][index], for_all[index] = values, Remote(len(values), total(values))
    parts = world.gather(for_all)
    if any(sample.completion.holder is not None for sample in samples):
        parts += world.exchange(outgoing)
    found = {index: values for part in parts for index, values in part.items()}
    return [found.get(index, ()) for index in range(len(samples))]


def total(logprobs: Sequence[float]) -> float:
    """Return the sum of a sample's log-probabilities. Every rank gets the same number, to the last bit."""
    if isinstance(logprobs, Remote):
        assert logprobs.total is not None
        return logprobs.total
    return float(np.asarray(logprobs, np.float64).sum())


def rollout_logprobs(sample: Sample) -> Sequence[float]:
    """Return the sampler's log-probability of each token that has a loss."""
    completion = sample.completion
    if sample.filtered:
        return ()
    if isinstance(completion.logprobs, Remote):
        assert completion.summary
        return Remote(completion.summary.loss_tokens, completion.summary.logprob_sum)
    if completion.loss_mask is None:
        return completion.logprobs
    return Array("d", np.asarray(completion.logprobs)[np.flatnonzero(completion.loss_mask)].tobytes())


def collect_on_main(world: "World", samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples, whole on the main rank, and unchanged on the others."""
    held = {index: sample for index, sample in enumerate(samples) if sample.completion.holder == world.rank}
    whole = {index: sample for part in world.gather_on_main(held) for index, sample in part.items()}
    return [whole.get(index, sample) for index, sample in enumerate(samples)]


def _outline_completion(completion: Completion) -> Completion:
    remote, trajectory = Remote(len(completion.ids)), completion.trajectory
    return replace(
        completion,
        ids=remote,
        logprobs=remote,
        text="",
        loss_mask=None if completion.loss_mask is None else remote,
        trajectory=trajectory and Trajectory((), (), _select(trajectory.infos, METRIC_INFOS)),
        routes=None,
    )


def _select(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _count_shared_tokens(prompt_routes: Sequence[np.ndarray]) -> int:
    """Return how much of a prompt its completions can share. It ends where their routes differ in its last block."""
    if not prompt_routes:
        return 0
    length = len(prompt_routes[0])
    last_block = max(length - VLLM_BLOCK_TOKENS, 1)  # which vLLM computes again for each request
    ends = np.array([routes[last_block:] for routes in prompt_routes])
    differs = np.flatnonzero((ends != ends[0]).any(axis=(0, 2)))
    return last_block + int(differs[0]) if len(differs) else length
