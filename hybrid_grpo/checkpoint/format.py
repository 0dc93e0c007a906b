"""Reads and writes `training_state/run.json`, in checkpoint format 1.

The keys are spelled out here, so that renaming a field of ours can't change the format. Never change a key, and give
a new one a default for the checkpoints that lack it. The same holds for the keys in the `state` and `restore` methods
of the logger, the health checks and the skipped steps, which are saved under "progress".
"""

import json
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hybrid_grpo.arrays import Array
from hybrid_grpo.checkpoint.folder import TRAINING_STATE, DamagedCheckpoint, unreadable
from hybrid_grpo.records import (
    Batch,
    Completion,
    Prompt,
    Sample,
    Score,
    ScoredGroup,
    Trajectory,
    groups_of,
    samples_of,
)
from hybrid_grpo.rollout.carried import PartialCompletion, PartialGroups

RECORD = f"{TRAINING_STATE}/run.json"

type Json = dict[str, Any]


@dataclass(frozen=True)
class RunRecord:
    """What a checkpoint records of its run, besides tensors."""

    asked: Json  # every flag, before anything was chosen for the user
    args: Json  # and after, as in args.json
    planned: Json  # the layout and the memory settings
    machines: Json  # the hardware that they were planned for
    data: dict[str, str]  # a digest of each dataset's rows
    started: str  # ISO 8601; chat templates that print the date keep printing this one
    progress: Json = field(default_factory=dict)  # the state of each part of the loop, by name
    # By hub id. Saved in the manifest, which outlives the training state and in which older releases allow new keys.
    hub_commits: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the frozen weights, by their role

    @classmethod
    def read(cls, checkpoint: Path, hub_commits: dict[str, str]) -> "RunRecord":
        try:
            values = json.loads((checkpoint / RECORD).read_bytes())
            return cls(
                asked=values["asked"],
                args=values["args"],
                planned=values["planned"],
                machines=values["machines"],
                data=values["data"],
                started=values["started"],
                progress=values.get("progress", {}),
                hub_commits=hub_commits,
                fingerprints=values.get("fingerprints", {}),
            )
        except OSError as error:
            raise unreadable(error, checkpoint / RECORD) from error
        except (ValueError, TypeError, KeyError) as error:
            raise DamagedCheckpoint(f"{checkpoint / RECORD} can't be read ({error}).") from error

    def write(self, checkpoint: Path) -> None:
        values = {
            "asked": self.asked,
            "args": self.args,
            "planned": self.planned,
            "machines": self.machines,
            "data": self.data,
            "started": self.started,
            "progress": self.progress,
            "fingerprints": self.fingerprints,
        }
        (checkpoint / RECORD).write_text(json.dumps(values) + "\n", encoding="ascii")


@dataclass(frozen=True)
class OpenGroup:
    """Where the prompt of a group comes from that --partial_rollouts has started, and not yet trained on."""

    is_resampled: bool  # whether it is from --dynamic_sample's order of the prompts
    position: int  # in that order


@dataclass(frozen=True)
class BufferState:
    """The position in the data, and all that has been sampled but not yet trained on."""

    prompts_taken: int
    resampled_prompts_taken: int
    sft_examples_taken: int
    batches: Sequence[Batch]
    prefetched: Sequence[ScoredGroup] = ()  # with --async_generate
    prefetched_fingerprint: str = ""  # of the prompts and settings that they were sampled for
    open_groups: Mapping[int, OpenGroup] = field(default_factory=dict)  # with --partial_rollouts, by group id
    carried: PartialGroups = field(default_factory=dict)  # the tokens that these groups have so far
    carried_fingerprint: str = ""

    def to_json(self) -> Json:
        prefetched = None
        if self.prefetched:
            prefetched = encode_batch(Batch(samples_of(self.prefetched), {})) | {"order": self.prefetched_fingerprint}
        values = {
            "prompts_taken": self.prompts_taken,
            "spares_taken": self.resampled_prompts_taken,
            "demonstrations_taken": self.sft_examples_taken,
            "pending": [encode_batch(batch) for batch in self.batches],
            "ahead": prefetched,
        }
        if self.open_groups:
            values["open_groups_fingerprint"] = self.carried_fingerprint
            values["open_groups"] = [
                {
                    "group": group,
                    "resampled": place.is_resampled,
                    "position": place.position,
                    "completions": list(map(_encode_partial, self.carried.get(group, ()))),
                }
                for group, place in self.open_groups.items()
            ]
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "BufferState":
        prefetched, open_groups = values.get("ahead"), values.get("open_groups", ())
        return cls(
            prompts_taken=values["prompts_taken"],
            resampled_prompts_taken=values["spares_taken"],
            sft_examples_taken=values["demonstrations_taken"],
            batches=[decode_batch(batch) for batch in values["pending"]],
            prefetched=groups_of(decode_batch(prefetched).samples) if prefetched else (),
            prefetched_fingerprint=prefetched["order"] if prefetched else "",
            open_groups={each["group"]: OpenGroup(each["resampled"], each["position"]) for each in open_groups},
            carried={
                each["group"]: tuple(map(_decode_partial, each["completions"]))
                for each in open_groups
                if each["completions"]
            },
            carried_fingerprint=values.get("open_groups_fingerprint", ""),
        )


def encode_batch(batch: Batch) -> Json:
    """Return a batch as JSON values, with each group's prompt once."""
    return {
        "prompts": {str(sample.group): _encode_prompt(sample.prompt) for sample in batch.samples},
        "samples": [_encode_sample(sample) for sample in batch.samples],
        "metrics": batch.metrics,
    }


def decode_batch(values: Mapping[str, Any]) -> Batch:
    prompts = {int(group): _decode_prompt(prompt) for group, prompt in values["prompts"].items()}
    samples = tuple(_decode_sample(sample, prompts[sample["group"]]) for sample in values["samples"])
    return Batch(samples, values["metrics"])


def _encode_prompt(prompt: Prompt) -> Json:
    """The messages and columns are left empty: a row may hold anything, and the rewards are done with it."""
    return {
        "dataset": prompt.dataset,
        "row": prompt.row,
        "messages": [],
        "columns": {},
        "text": prompt.text,
        "ids": prompt.ids,
        "where": prompt.where,
    }


def _decode_prompt(values: Json) -> Prompt:
    return Prompt(
        dataset=values["dataset"],
        row=values["row"],
        messages=(),
        columns={},
        text=values["text"],
        ids=tuple(values["ids"]),
        where=values.get("where", ""),
    )


def _encode_sample(sample: Sample) -> Json:
    score = sample.score
    return {
        "group": sample.group,
        "completion": _encode_completion(sample.completion),
        "score": {"rewards": dict(score.rewards), "total": score.total, "extras": dict(score.extras)},
        "advantage": sample.advantage,
        "steps": sample.steps,
        "filtered": sample.filtered,
        "old_logprobs": _tuple_or_none(sample.old_logprobs),
        "ref_logprobs": _tuple_or_none(sample.ref_logprobs),
        "old_is_samplers": sample.old_is_rollout,
    }


def _decode_sample(values: Json, prompt: Prompt) -> Sample:
    score = values["score"]
    return Sample(
        group=values["group"],
        prompt=prompt,
        completion=_decode_completion(values["completion"]),
        score=Score(rewards=score["rewards"], total=score["total"], extras=score.get("extras", {})),
        advantage=values["advantage"],
        steps=tuple(values["steps"]),
        filtered=values["filtered"],
        old_logprobs=_array_or_none(values["old_logprobs"]),
        ref_logprobs=_array_or_none(values["ref_logprobs"]),
        old_is_rollout=values.get("old_is_samplers", False),
    )


def _encode_completion(completion: Completion) -> Json:
    trajectory = None
    if episode := completion.trajectory:
        trajectory = {"messages": episode.messages, "spans": episode.spans, "infos": dict(episode.infos)}
    return {
        "ids": tuple(completion.ids),
        "logprobs": tuple(completion.logprobs),
        "finish_reason": completion.finish_reason,
        "text": completion.text,
        "policy_version": completion.policy_version,
        "loss_mask": None if completion.loss_mask is None else tuple(map(bool, completion.loss_mask)),
        "trajectory": trajectory,
        "routes": None if completion.routes is None else b64encode(completion.routes).decode(),
        **({"policy_versions": completion.policy_versions} if completion.policy_versions else {}),
    }


def _decode_completion(values: Json) -> Completion:
    trajectory = None
    if episode := values.get("trajectory"):
        spans = tuple((start, end) for start, end in episode["spans"])
        trajectory = Trajectory(messages=tuple(episode["messages"]), spans=spans, infos=episode["infos"])
    return Completion(
        ids=values["ids"],
        logprobs=values["logprobs"],
        finish_reason=values["finish_reason"],
        text=values["text"],
        policy_version=values["policy_version"],
        loss_mask=values.get("loss_mask"),
        trajectory=trajectory,
        routes=None if values.get("routes") is None else b64decode(values["routes"]),
        policy_versions=tuple((first, version) for first, version in values.get("policy_versions", ())) or None,
    )


def _encode_partial(completion: PartialCompletion) -> Json:
    """The ids are little-endian int32 and the log-probabilities float32, both in base64."""
    return {
        "ids": b64encode(array("i", completion.ids)).decode(),
        "logprobs": b64encode(array("f", completion.logprobs)).decode(),
        "policy_versions": completion.policy_versions,
        "finish_reason": completion.finish_reason,
        "routes": None if completion.routes is None else b64encode(completion.routes).decode(),
    }


def _decode_partial(values: Json) -> PartialCompletion:
    return PartialCompletion(
        ids=array("i", b64decode(values["ids"])),
        logprobs=array("f", b64decode(values["logprobs"])),
        policy_versions=tuple((token, version) for token, version in values["policy_versions"]),
        finish_reason=values["finish_reason"],
        routes=None if values["routes"] is None else b64decode(values["routes"]),
    )


def _tuple_or_none[T](values: Iterable[T] | None) -> tuple[T, ...] | None:
    return None if values is None else tuple(values)


def _array_or_none(logprobs: Sequence[float] | None) -> Array | None:
    return None if logprobs is None else Array("d", logprobs)
