"""Puts the runs' data, the style and the script into one file that may load nothing else."""

import os
from base64 import b64encode
from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

from hybrid_grpo.reporting.report.data import as_script_data
from hybrid_grpo.reporting.report.run import read_run

SCRIPTS = ("elements.js", "charts.js", "groups.js", "run.js", "comparison.js", "report.js")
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
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def render(folders: Sequence[Path]) -> str:
    """Return the report's HTML, for these resolved folders.

    The runs' text appears only as JSON, which the script turns only into text nodes.
    """
    common = os.path.commonpath([folder.parent for folder in folders])
    are_named_apart = len({folder.name for folder in folders}) == len(folders)
    names = [folder.name if are_named_apart else str(folder.relative_to(common)) for folder in folders]
    runs = [{"name": name, **read_run(folder, folders)} for name, folder in zip(names, folders, strict=True)]
    data = {"made": f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}", "runs": runs}
    style, script = _read_asset("report.css"), "\n".join(['"use strict";', *map(_read_asset, SCRIPTS)])
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    return PAGE.format(policy=policy, style=style, script=script, data=as_script_data(data))


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
