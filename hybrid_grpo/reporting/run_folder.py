"""The files of a run's folder, other than its checkpoints."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from hybrid_grpo.reporting.eval_metrics import RowResult
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Sample

ARGS, LOG, COMPLETIONS, EVAL_ROWS = "args.json", "logging.jsonl", "completions.jsonl", "eval_completions.jsonl"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def check_unused(self) -> None:
        patterns = (ARGS, LOG, COMPLETIONS, EVAL_ROWS, "checkpoint-*")
        if found := next((entry for pattern in patterns for entry in self.path.glob(pattern)), None):
            raise UserError(
                f"--output_dir {self.path} holds an earlier run ({found.name}), which is never overwritten. "
                "Choose another folder, or move that one away."
            )

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise UserError(
                f"--output_dir {self.path} can't be written to ({error.strerror}). Choose another folder."
            ) from error

    def write_args(self, values: Mapping[str, Any]) -> None:
        try:
            with (self.path / ARGS).open("x", encoding="utf-8") as file:
                file.write(json.dumps(values, indent=2) + "\n")
        except FileExistsError as error:
            raise UserError(f"--output_dir {self.path} was taken by another run. Choose another folder.") from error

    def append_metrics(self, line: Mapping[str, float]) -> None:
        self._append(LOG, [line])

    def append_completions(self, step: int, batch: Sequence[Sample]) -> None:
        """Those that no earlier step has trained on."""
        self._append(COMPLETIONS, (_completion_line(step, sample) for sample in batch if sample.steps[0] == step))

    def append_eval_rows(self, step: int, rows: Sequence[RowResult]) -> None:
        self._append(EVAL_ROWS, ({"step": step, **row.line(with_texts=True)} for row in rows))

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        # Escaped to ASCII, so that no reader takes a sampled U+2028 for the end of a line.
        with (self.path / name).open("a", encoding="ascii") as file:
            file.writelines(json.dumps(line) + "\n" for line in lines)


def _completion_line(step: int, sample: Sample) -> dict[str, Any]:
    prompt, completion = sample.prompt, sample.completion
    return {
        "step": step,
        "steps": sample.steps,
        "dataset": prompt.dataset,
        "row": prompt.row,
        "policy_version": completion.policy_version,
        "group": sample.group,
        "prompt": prompt.text,
        "completion": completion.text,
        "prompt_ids": prompt.ids,
        "completion_ids": completion.ids,
        **({} if all(sample.loss_mask) else {"loss_mask": [int(kept) for kept in sample.loss_mask]}),
        "rollout_logprobs": completion.logprobs,
        "finish_reason": completion.finish_reason,
        "rewards": dict(sample.score.rewards),
        "reward": sample.score.total,
        "advantage": sample.advantage,
    }
