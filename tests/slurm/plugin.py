"""A reward that lets a test hold a run in the middle of a step."""

import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ["TEST_FOLDER"])
ATTEMPT = os.environ.get("SLURM_RESTART_COUNT", "0")


def held(completion_ids):
    (FOLDER / f"scoring-{ATTEMPT}-{os.environ.get('RANK')}").write_text(json.dumps(dict(os.environ)))
    while (FOLDER / "hold").exists() and (FOLDER / "run/logging.jsonl").exists():
        (FOLDER / f"held-{ATTEMPT}").touch()
        time.sleep(0.1)
    return [sum(ids) % 11 / 11 for ids in completion_ids]
