"""The example script, in fresh interpreters. `accelerate launch` starts several ranks through torchrun."""

import json
from pathlib import Path

import torch

from tests.cli.test_launchers import run
from tests.support.command import read_lines
from tests.support.replay import load
from tests.support.tiny import write_tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples/trl_script.py"


def test_the_example_trains_on_two_ranks_under_accelerate(tmp_path):
    model, folder = write_tiny_model(tmp_path / "model"), tmp_path / "run"
    launcher = ["accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--mixed_precision", "bf16"]
    result = run([*launcher, EXAMPLE, model, folder, "2"], tmp_path, private_network=True)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("mixed_precision has no effect") == 1
    assert json.loads((folder / "args.json").read_text())["global_batch_size"] == 16
    assert [line["step"] for line in read_lines(folder / "logging.jsonl")] == [1, 2]
    start, last, final = (load(path).lm_head.weight for path in (model, folder / "checkpoint-2", folder / "final"))
    assert torch.equal(final, last)
    assert not torch.equal(final, start)
