"""`hybrid-grpo score`: run the rewards on a file of completions, without a policy model."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from pydantic import Field

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.inputs import RowSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.data.load import RowReader
from hybrid_grpo.data.messages import conversation
from hybrid_grpo.data.rows import Row
from hybrid_grpo.errors import UserError, collect_notices, first_line, show
from hybrid_grpo.records import Completion, Group, Prompt, ScoredGroup, Trajectory
from hybrid_grpo.reporting.terminal import redirect_stdout_to_stderr
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.builtin import BUILT_INS
from hybrid_grpo.rewards.manager import RewardManager

type Encode = Callable[[str], Sequence[int]]


class ScoreFlags(SettingsGroup):
    """Completions"""

    file: str = Field(
        min_length=1,
        description="a JSONL, JSON, CSV or Parquet file with a completion in each row, or a run's completions.jsonl",
    )
    model: str | None = Field(
        None, min_length=1, description="the model whose tokenizer counts the tokens of rows without completion_ids"
    )
    max_completion_length: int = SamplingSettings.model_fields["max_completion_length"]  # type: ignore[assignment]
    rows: RowSettings
    rewards: RewardSettings


COMMAND = Command("score", ScoreFlags, "FILE --reward_funcs F [flags]", positionals=("file",))


def run(words: Sequence[str]) -> None:
    flags = COMMAND.parse(words)
    rows = _read_rows(flags.file, flags.rows)
    encode = _load_encoder(flags.model) if flags.model else _encode_words
    groups = _make_groups(flags, rows, encode)
    with redirect_stdout_to_stderr():
        if left_out := sorted({str(name) for row in rows for name in row.columns.get("row_columns_left_out") or ()}):
            show(f"Some rows lack the columns {', '.join(left_out)}, which were too long for the run to log.")
        scored = _score(flags, groups, lacks_ids=any(row.columns.get("completion_ids") is None for row in rows))
    for score in (score for group in scored for score in group.scores):
        print(json.dumps({"rewards": score.rewards, "reward": score.total}))


def _score(flags: ScoreFlags, groups: Sequence[Group], lacks_ids: bool) -> list[ScoredGroup]:
    prompts = [group.prompt for group in groups]
    columns = {name for prompt in prompts for name in prompt.columns}
    context = RewardContext(flags.model_dump(exclude={"rows", "rewards"}), columns, _device(flags.rewards))
    with RewardManager(flags.rewards, context) as reward_manager:
        for notice in reward_manager.check(prompts):
            show(notice)
        if _needs_tokens(flags.rewards) and not flags.model and lacks_ids:
            show("Where a row has no completion_ids, each word counts as a token. Give --model for its true length.")
        scored = reward_manager.score(groups)
        reward_stats = reward_manager.take_stats()
    for notice in reward_stats.notices:
        show(notice)
    for metric, value in reward_stats.metrics().items():
        if value or metric not in reward_stats.failures:
            show(f"{metric}: {value:g}")
    return scored


def _needs_tokens(settings: RewardSettings) -> bool:
    return any(name not in BUILT_INS or BUILT_INS[name].counts_tokens for name in settings.reward_funcs)


def _read_rows(file: str, settings: RowSettings) -> list[Row]:
    path, reader = Path(os.path.expanduser(file)), RowReader(settings, ["completion"])  # noqa: PTH111 (Path's raises)
    if not os.path.exists(path):  # noqa: PTH110
        raise UserError(f"{file}: no such file (looked for {path.absolute()}). Give a JSONL file of completions.")
    with collect_notices() as notices:
        if not (rows := list(reader.read_file(path))):
            raise UserError(f'{file} has no rows. Write one on each line, such as {{"completion": "4", "answer": 4}}.')
        reader.finish()
    for notice in notices:
        show(notice)
    return rows


def _make_groups(flags: ScoreFlags, rows: Sequence[Row], encode: Encode) -> list[Group]:
    """Make a group of each row, or of the lines of a run's completions.jsonl that were one group in the run."""

    def group_of(index: int) -> object:
        line = rows[index].columns
        return [line.get(name) for name in ("group", "dataset", "row")] if _is_from_run(rows[index]) else index

    groups: list[Group] = []
    for _, members in groupby(range(len(rows)), group_of):
        indices = list(members)
        completions = tuple(_make_completion(rows[index], encode) for index in indices)
        groups.append(Group(len(groups), _make_prompt(flags, indices[0], rows[indices[0]]), completions))
    return groups


def _is_from_run(row: Row) -> bool:
    return isinstance(row.columns.get("row_columns"), dict)


def _make_prompt(flags: ScoreFlags, index: int, row: Row) -> Prompt:
    line, dataset = row.columns, flags.file
    if _is_from_run(row):  # the rewards get the dataset's row, as they did in the run
        row = Row(line["row_columns"], row.where)
        dataset, index = str(line.get("dataset", dataset)), line.get("row", index)
    try:
        messages = tuple(line.get("prompt_messages") or conversation(row, None))
    except UserError:
        if flags.rewards.reward_model:
            raise
        messages = ()  # most rewards read no prompt
    text = line.get("prompt")
    return Prompt(dataset, index, messages, row.columns, text if isinstance(text, str) else "", (), row.where)


def _make_completion(row: Row, encode: Encode) -> Completion:
    text, ids = row.columns.get("completion"), row.columns.get("completion_ids")
    if isinstance(text, list) and text and isinstance(text[-1], dict):  # chat turns, as in TRL's datasets
        text = text[-1].get("content")
    if not isinstance(text, str):
        raise UserError(
            f"{row.where}: a row needs the column completion, with the text to score as a string. "
            f"Columns found: {', '.join(row.columns) or 'none'}."
        )
    if ids is not None and not (isinstance(ids, list) and all(map(_is_token_id, ids))):
        raise UserError(f"{row.where}: completion_ids is {ids!r:.60}. Give a list of token ids, or leave it out.")
    reason: Any = row.columns.get("finish_reason") or "stop"
    completion = Completion(tuple(encode(text) if ids is None else ids), (), reason, text, 0)
    return _with_run_fields(completion, row.columns) if _is_from_run(row) else completion


def _is_token_id(value: object) -> bool:
    return isinstance(value, int) and abs(value) < 2**31


def _with_run_fields(completion: Completion, line: Mapping[str, Any]) -> Completion:
    """Add what a line of completions.jsonl has about the policy version and about an episode."""
    completion = replace(completion, policy_version=line.get("policy_version", 0))
    if "rollout_infos" not in line or "messages" not in line:
        return completion
    mask = tuple(map(bool, line.get("loss_mask") or [1] * len(completion.ids)))
    edges = [index for index, (a, b) in enumerate(pairwise((False, *mask, False))) if a != b]
    trajectory = Trajectory(
        tuple(line["messages"]), tuple(zip(edges[::2], edges[1::2], strict=True)), line["rollout_infos"]
    )
    # --overlong_filter logs a mask of zeros, although the model wrote those tokens.
    return replace(completion, loss_mask=mask if any(mask) else None, trajectory=trajectory)


def _encode_words(text: str) -> list[int]:
    """Return one token id per word, as a stand-in for a tokenizer."""
    ids: dict[str, int] = {}
    return [ids.setdefault(word, len(ids)) for word in text.split()]


def _load_encoder(model: str) -> Encode:
    """Return the model's encode function. It uses `tokenizers` directly, so that this command doesn't import torch."""
    from tokenizers import Tokenizer

    folder = Path(model).expanduser()
    try:
        tokenizer = (
            Tokenizer.from_file(str(folder / "tokenizer.json")) if folder.exists() else Tokenizer.from_pretrained(model)
        )
    except Exception as error:  # tokenizers raises plain Exception
        cause = first_line(error)
        raise UserError(f"--model {model}: can't load its tokenizer.json ({cause}). Check the name.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def _device(settings: RewardSettings) -> str:
    if not settings.reward_model:
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
