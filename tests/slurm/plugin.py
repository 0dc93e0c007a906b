"""A reward that lets a test hold a run in the middle of a step, and see where it caches."""

import os
import time
from pathlib import Path

FOLDER = Path(os.environ["TEST_FOLDER"])
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


def held(completion_ids):
    (FOLDER / "caches").write_text("\n".join(os.environ[name] for name in CACHES))
    while (FOLDER / "hold").exists() and (FOLDER / "run/logging.jsonl").exists():
        (FOLDER / "held").touch()
        time.sleep(0.1)
    return [sum(ids) % 11 / 11 for ids in completion_ids]
