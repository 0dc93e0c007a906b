import json
import sys
from contextlib import ExitStack
from textwrap import dedent

import pytest

from hybrid_grpo.cli.main import main
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.plugins import swift
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager


@pytest.fixture(autouse=True)
def no_plugin_left_behind(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    swift.orms.clear()


@pytest.fixture
def reward_manager(tmp_path):
    """Makes a Scorer from a plugin's source."""
    with ExitStack() as scorers:

        def reward_manager(source, *names, more=(), context=None, **flags):
            path = tmp_path / "plugin.py"
            path.write_text(dedent(source))
            plugins = tuple(map(str, (path, *more)))
            settings = RewardSettings(reward_funcs=names or ("f",), external_plugins=plugins, **flags)
            return scorers.enter_context(RewardManager(settings, RewardContext(**context or {})))

        yield reward_manager


@pytest.fixture
def score(tmp_path, capfd):
    def score(rows, *flags):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = main(["score", str(path), *map(str, flags)])
        out, err = capfd.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return score
