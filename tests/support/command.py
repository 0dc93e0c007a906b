"""Runs `hybrid-grpo` as a user would, without paying for its imports each time."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from hybrid_grpo.cli.main import main
from tests.support.ranks import in_fresh_process

REWARDS = Path(__file__).with_name("rewards.py")
# With an epsilon of 1, Adam's update is proportional to the gradient, so the weights show the gradient's size.
REPLAYABLE = {
    "torch_dtype": "float32",
    "tuner_type": "full",
    "adam_epsilon": 1,
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "temperature": 0.7,
    "beta": 0.3,
    "max_steps": 3,
    "num_generations": 4,
    "global_batch_size": 12,
    "per_device_train_batch_size": 3,
    "micro_batch_tokens": 64,
    "max_completion_length": 10,
    "external_plugins": REWARDS,
    "reward_funcs": "checksum",
    "log_completions": True,
    "logging_steps": 1,
    "report_to": "none",
    "save_steps": 1,
}


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str  # stdout and stderr, of every rank


def hybrid_grpo(words, **variables):
    return in_fresh_process(run_here, [str(word) for word in words], variables)


def layout(ranks, tp=1, pp=1, vllm_tp=None, **flags):
    return {
        "ranks": ranks,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "use_vllm": vllm_tp is not None,
        "vllm_tensor_parallel_size": vllm_tp,
        **flags,
    }


def train_words(model, folder, /, **flags):
    """A small replayable run that writes to folder/run. A flag set to None is left out."""
    dataset = folder / "prompts.jsonl"
    dataset.write_text("".join(json.dumps({"prompt": f"Row {i}" + " and on" * (i % 4)}) + "\n" for i in range(7)))
    flags = REPLAYABLE | {"model": model, "dataset": dataset, "output_dir": folder / "run"} | flags
    words = ["train"]
    for name, value in flags.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def train(model, folder, ranks=1, **flags):
    """Returns the run's folder."""
    folder.mkdir(exist_ok=True)
    outcome = hybrid_grpo(train_words(model, folder, **flags), NPROC_PER_NODE=str(ranks))
    assert outcome.status == 0, outcome.output
    assert "Traceback" not in outcome.output, outcome.output
    return folder / "run"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_here(words, variables):
    """Takes over this process's output, so call it in a fresh one."""
    os.environ.update(variables)
    with TemporaryDirectory() as scratch, (Path(scratch) / "output").open("a+") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        try:
            status = main(words)
        except SystemExit as stop:
            status = stop.code
        sys.stdout.flush()
        output.seek(0)
        return Outcome(status, output.read())
