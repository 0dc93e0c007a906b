"""Puts a run's data, the style and the script into one file that may load nothing else."""

import json
from base64 import b64encode
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from hybrid_grpo.reporting.report.data import (
    EVALUATION,
    TRAINING,
    Curves,
    Reader,
    as_script_data,
    read_groups,
    shorten,
    subsample,
    to_number,
)
from hybrid_grpo.reporting.run_folder import ARGS, COMPLETIONS, EVAL_ROWS, LOG, RESUMES, WARNINGS

MAX_WARNINGS = 100
SCRIPTS = ("elements.js", "charts.js", "groups.js", "report.js")
PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>hybrid-grpo report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<main><noscript>This report draws itself with JavaScript. It makes no network request.</noscript></main>
<script type="application/json" id="run">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def render(folder: Path) -> str:
    """Return the report's HTML. The run's text appears only as JSON, which the script turns only into text nodes."""
    style, script = _read_asset("report.css"), "\n".join(['"use strict";', *map(_read_asset, SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return PAGE.format(policy=policy, style=style, script=script, data=as_script_data(_read_run(folder)))


def _read_run(folder: Path) -> dict[str, Any]:
    reader, args = Reader(), _read_settings(folder / ARGS)
    curves = Curves(reader.lines(folder / LOG))
    groups, group_notes = read_groups(folder / COMPLETIONS, TRAINING, reader)
    rows, row_notes = read_groups(folder / EVAL_ROWS, EVALUATION, reader)
    warnings = [{"step": line["step"], "text": shorten(line.get("text"))} for line in reader.lines(folder / WARNINGS)]
    resumes = sorted({line["step"] for line in reader.lines(folder / RESUMES)})
    notes = [*curves.omissions(), *group_notes, *row_notes]
    if len(warnings) > MAX_WARNINGS:
        notes.append(f"{MAX_WARNINGS} of the {len(warnings):,} warnings are shown.")
    notes += [f"{name} has lines that can't be read, which are left out." for name in sorted(reader.damaged)]
    ends = {key: subsample(curves.points(key), 2) for key in ("step", "reward", "eval_reward", "memory/peak_gib")}
    return {
        "name": folder.resolve().name,
        "made": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        "settings": {
            name: shorten(value if isinstance(value, str) else json.dumps(value)) for name, value in args.items()
        },
        "steps": to_number(args.get("max_steps")),
        "ends": {key: [value for _, value in points] for key, points in ends.items()},
        "charts": curves.charts(),
        "times": curves.times(),
        "warnings": subsample(warnings, MAX_WARNINGS),
        "resumes": resumes,
        "groups": sorted([*groups, *rows], key=lambda group: group["step"]),
        "notes": notes,
    }


def _read_settings(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return {}


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
