"""Logs completions: all of them to completions.jsonl, while the run goes on, and some to the trackers."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

from pydantic import TypeAdapter

from hybrid_grpo.arrays import Array
from hybrid_grpo.distributed.world import World
from hybrid_grpo.records import Sample
from hybrid_grpo.reporting.run_folder import RunFolder, as_json

MAX_TRACKER_TOKENS = 4_000_000  # of the completions that the trackers get in one step: about 16 MB of text
_NUMBERS = TypeAdapter[list[Any]](list[Any])


def write_completions(world: World, folder: RunFolder, step: int, batch: Sequence[Sample]) -> None:
    """Log the completions that this step is the first to train on. All ranks call this together.

    Each holder encodes its own lines. The main rank receives and writes one group at a time, in the batch's order.
    """
    samples = (sample for sample in batch if sample.steps[0] == step)

    def each_group() -> Iterator[bytes | Exception]:
        for (_, holder), group in groupby(samples, key=lambda sample: (sample.group, _holder(sample))):
            if holder == world.rank:
                yield _encode_group(step, group)
            elif world.is_main:
                yield world.receive(holder)

    groups = each_group()
    try:
        if world.is_main:
            folder.append_completions(map(_lines_or_raise, groups))
        else:
            for lines in groups:
                world.send(lines, 0)
    finally:
        for _ in groups:  # after a failed write, so that no sender waits for ever
            pass
        world.barrier()  # a rank that exits with an error ends the job, so it must wait for the write


def encode_line(step: int, sample: Sample) -> bytes:
    """Return a sample's line of completions.jsonl. For the arrays, pydantic is several times faster than `json`."""
    fields = (
        f'"{name}": '.encode() + _NUMBERS.dump_json(value.tolist())
        if isinstance(value, Array)
        else as_json({name: value})[1:-1].encode()
        for name, value in _line(step, sample).items()
    )
    return b"{" + b", ".join(fields) + b"}\n"


def tracker_rows(world: World, batch: Sequence[Sample]) -> list[dict[str, Any]]:
    """Return rows for the batch's first completions, on the main rank. All ranks call this together."""
    tokens_before = accumulate((len(sample.ids) for sample in batch), initial=0)
    own = {
        index: _tracker_row(sample)
        for index, (sample, tokens) in enumerate(zip(batch, tokens_before, strict=False))
        if tokens < MAX_TRACKER_TOKENS and _holder(sample) == world.rank
    }
    rows = {index: row for part in world.gather_on_main(own) for index, row in part.items()}
    return [rows[index] for index in sorted(rows)]


def _encode_group(step: int, group: Iterable[Sample]) -> bytes | Exception:
    """Return the group's lines, or the error. The main rank waits for one or the other."""
    try:
        return b"".join(encode_line(step, sample) for sample in group)
    except Exception as error:
        return error


def _lines_or_raise(lines: bytes | Exception) -> bytes:
    if isinstance(lines, Exception):
        raise lines
    return lines


def _holder(sample: Sample) -> int:
    return sample.completion.holder or 0


def _line(step: int, sample: Sample) -> dict[str, Any]:
    prompt, completion = sample.prompt, sample.completion
    line = {
        "step": step,
        "steps": sample.steps,
        "dataset": prompt.dataset,
        "row": prompt.row,
        "policy_version": completion.policy_version,
        **({"policy_versions": completion.policy_versions} if completion.policy_versions else {}),
        "group": sample.group,
        "prompt": prompt.text,
        "completion": completion.text,
        **(completion.trajectory.logged if completion.trajectory else {}),
        "prompt_ids": prompt.ids,
        "completion_ids": completion.ids,
        **({} if sample.loss_tokens == len(sample.ids) else {"loss_mask": sample.loss_mask}),
        "rollout_logprobs": completion.logprobs,
        "finish_reason": completion.finish_reason,
        "rewards": dict(sample.score.rewards),
        "reward": sample.score.total,
        "advantage": sample.advantage,
    }
    return line | {name: value for name, value in sample.score.extras.items() if name not in {*line, "loss_mask"}}


def _tracker_row(sample: Sample) -> dict[str, Any]:
    return {
        "dataset": sample.prompt.dataset,
        "row": sample.prompt.row,
        "prompt": sample.prompt.text,
        "completion": sample.completion.text,
        **{f"rewards/{name}": value for name, value in sample.score.rewards.items()},
        "reward": sample.score.total,
        "advantage": sample.advantage,
    }
