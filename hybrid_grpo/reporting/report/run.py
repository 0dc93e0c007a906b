"""Collects what the report shows of one run: its settings, its history, its best checkpoint and its completions."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from hybrid_grpo.reporting.report.curves import Curves
from hybrid_grpo.reporting.report.data import (
    EVALUATION,
    TRAINING,
    Line,
    PageData,
    Reader,
    as_text,
    read_groups,
    shorten,
    subsample,
    to_number,
)
from hybrid_grpo.reporting.run_folder import ARGS, COMPLETIONS, EVAL_ROWS, LOG, RESUMES, WARNINGS

MAX_WARNINGS = 100
RECENT_LINES = 10  # one step's reward is too noisy to compare runs by


def read_run(folder: Path, on_the_page: Sequence[Path]) -> PageData:
    """Return a run's data for the page. `on_the_page` has the folders of all its runs, including this one."""
    reader, args = Reader(), _read_object(folder / ARGS)
    ancestors = _ancestors(folder, reader)
    curves = Curves(chain(_inherited_lines(ancestors, reader), reader.lines(folder / LOG)))
    own = Curves(reader.lines(folder / LOG)) if ancestors else curves
    groups, group_notes = read_groups(folder / COMPLETIONS, TRAINING, reader, len(on_the_page))
    rows, row_notes = read_groups(folder / EVAL_ROWS, EVALUATION, reader, len(on_the_page))
    warnings = [{"step": line["step"], "text": shorten(line.get("text"))} for line in reader.lines(folder / WARNINGS)]
    notes = [*curves.omissions(), *group_notes, *row_notes]
    if len(warnings) > MAX_WARNINGS:
        notes.append(f"{MAX_WARNINGS} of the {len(warnings):,} warnings are shown.")
    notes += [f"{name} has lines that can't be read, which are left out." for name in sorted(reader.damaged)]
    notes += [
        f"The history up to step {step} is missing, because {parent / LOG} can't be read."
        for parent, step in ancestors
        if not os.access(parent / LOG, os.R_OK)
    ]
    ends = {key: subsample(curves.points(key), 2) for key in ("step", "reward", "eval_reward", "memory/peak_gib")}
    recent = [value for _, value in own.points("reward")[-RECENT_LINES:]]
    return {
        "settings": {name: as_text(value) for name, value in args.items()},
        "steps": to_number(args.get("max_steps")),
        "branch": _describe_branch(*ancestors[0], on_the_page) if ancestors else None,
        "best": _best_checkpoint(folder),
        "ends": {key: [value for _, value in points] for key, points in ends.items()},
        "recentReward": to_number(fmean(recent)) if recent else None,
        "metrics": curves.metrics(),
        "charts": curves.charts(),
        "times": own.times(),
        "warnings": subsample(warnings, MAX_WARNINGS),
        "warningCount": len(warnings),
        "resumes": sorted({line["step"] for line in reader.lines(folder / RESUMES) if not line.get("branch")}),
        "groups": sorted([*groups, *rows], key=lambda group: group["step"]),
        "notes": notes,
    }


def _ancestors(folder: Path, reader: Reader) -> list[tuple[Path, float]]:
    """Return the run that this one branched from, its parent and so on, each with the last step in common."""
    found: dict[Path, float] = {}
    child = folder
    while os.access(child / RESUMES, os.R_OK) and (first := next(reader.lines(child / RESUMES), {})).get("branch"):
        child = Path(str(first.get("checkpoint"))).parent.resolve()
        if child == folder or child in found:  # a folder's name was used again
            break
        found[child] = min([first["step"], *found.values()])
    return list(found.items())


def _inherited_lines(ancestors: Sequence[tuple[Path, float]], reader: Reader) -> Iterator[Line]:
    for parent, step in reversed(ancestors):
        if os.access(parent / LOG, os.R_OK):
            yield from (line for line in reader.lines(parent / LOG) if line["step"] <= step)


def _describe_branch(parent: Path, step: float, on_the_page: Sequence[Path]) -> PageData:
    return {"parent": parent.name, "step": step, "index": on_the_page.index(parent) if parent in on_the_page else None}


def _best_checkpoint(folder: Path) -> PageData | None:
    """Return the checkpoint that the `best` link names. The manifests also say so where a run or a copy has no link."""
    found = []
    for path in folder.glob("checkpoint-*/hybrid_grpo.json"):
        manifest = _read_object(path)
        if None not in (to_number(manifest.get("eval_reward")), to_number(manifest.get("step"))):
            found.append((manifest["eval_reward"], manifest["step"], path.parent.name))
    return dict(zip(("reward", "step", "name"), max(found), strict=True)) if found else None


def _read_object(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return {}
