"""What the logs keep of a row and of the rewards' outputs, so that a run can be inspected and scored again."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hybrid_grpo.data.messages import conversation, is_blank
from hybrid_grpo.data.rows import Row
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Prompt
from hybrid_grpo.rewards.accuracy import gold_answers
from hybrid_grpo.rewards.base import RewardResult
from hybrid_grpo.rewards.json_values import as_text, is_too_long, shortened, to_json_value
from hybrid_grpo.rewards.per_sample import ground_truth


def row_fields(prompt: Prompt, *, parsed_gold: bool, with_columns: bool) -> dict[str, Any]:
    """Return the fields that all completions of a prompt share. With `parsed_gold`, the gold is `accuracy`'s."""
    fields: dict[str, Any] = {}
    gold = " | ".join(gold_answers(prompt)) if parsed_gold else to_json_value(ground_truth(prompt))
    if not is_blank(gold):
        fields["gold"] = shortened(as_text(gold))
    if not is_blank(source := to_json_value(prompt.columns.get("data_source"))):
        fields["data_source"] = as_text(source)
    return fields | (_columns(prompt) if with_columns else {})


def output_fields(outcomes: Mapping[str, RewardResult]) -> dict[str, Any]:
    """Return the fields that hold what the rewards said about one completion, besides its scores."""
    outputs = {
        name: {"failure": outcome.failure.kind} if outcome.failure else outcome.outputs
        for name, outcome in outcomes.items()
        if outcome.failure or outcome.outputs
    }
    extras = {column: value for outcome in outcomes.values() for column, value in outcome.extras.items()}
    return ({"reward_outputs": outputs} if outputs else {}) | extras


def _columns(prompt: Prompt) -> dict[str, Any]:
    """Return the row's columns, and its messages if they don't follow from those, as with --system."""
    columns = to_json_value(prompt.columns)
    kept = {name: value for name, value in columns.items() if not is_too_long(value)}
    fields: dict[str, Any] = {"row_columns": kept}
    if left_out := [name for name in columns if name not in kept]:
        fields["row_columns_left_out"] = left_out
    with suppress(UserError):
        if conversation(Row(kept, prompt.where), None) == prompt.messages:
            return fields
    return fields | {"prompt_messages": to_json_value(prompt.messages)}
