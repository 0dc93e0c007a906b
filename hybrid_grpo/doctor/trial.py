"""The trial run: a short `train` job on random weights, set up so that transformers can repeat it."""

import json
import random
import shutil
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid_grpo.config.model import ModelSettings
from hybrid_grpo.doctor import reward
from hybrid_grpo.doctor.comparison import COMPARED_STEPS

GRADIENT_NORM = 1e-3  # every gradient is clipped to this, so the learning rate alone sets an update's norm
# An update's norm over the square root of the hidden size. At any width, it moves the log-probabilities of the next
# step's tokens by many times bfloat16's error, so a sampler that misses the update is found.
UPDATE_SIZES = {"lora": 0.5, "full": 0.1}
FLAGS = {
    "max_steps": COMPARED_STEPS,
    # With an epsilon of 1, Adam's update is proportional to the gradient, and not to its sign.
    "adam_epsilon": 1,
    "max_grad_norm": GRADIENT_NORM,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "loss_type": "grpo",
    "temperature": 0.7,
    "beta": 0.3,
    "num_generations": 4,
    "max_completion_length": 8,
    "use_chat_template": False,
    "reward_funcs": [reward.spread.__name__],
    "log_completions": True,
    "logging_steps": 1,
    "save_steps": 1,
    "report_to": ["none"],
}


@dataclass(frozen=True)
class Trial:
    """The files of a trial. `hybrid-grpo train --config` runs its `flags_file`."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def run(self) -> Path:
        return self.folder / "run"

    @property
    def flags_file(self) -> Path:
        return self.folder / "flags.json"

    def read_flags(self) -> dict[str, Any]:
        return json.loads(self.flags_file.read_text())

    def write_job(self, hidden: int, groups: int, prompt_lengths: Sequence[int], changes: Mapping[str, Any]) -> None:
        """Writes the prompts, the reward and the flags. A step has `groups` prompts, of these lengths in turn."""
        flags: dict[str, Any] = {**FLAGS, **changes}
        letters, prompts = random.Random(0), self.folder / "prompts.jsonl"
        lengths = (prompt_lengths[row % len(prompt_lengths)] for row in range(groups * flags["max_steps"]))
        rows = ({"prompt": "".join(letters.choices(string.ascii_letters, k=length))} for length in lengths)
        prompts.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        # A plugin's folder joins the import path, where this package's kernels.py would pass for Hugging Face's.
        flags["external_plugins"] = [str(shutil.copyfile(reward.__file__, self.folder / "trial_reward.py"))]
        flags |= {"model": str(self.model), "dataset": [str(prompts)], "output_dir": str(self.run)}
        flags |= {"global_batch_size": groups * flags["num_generations"], "learning_rate": _rate(flags, hidden)}
        self.flags_file.write_text(json.dumps(flags, indent=2))


def _rate(flags: Mapping[str, Any], hidden: int) -> float:
    model = ModelSettings(**{name: flags[name] for name in ModelSettings.model_fields if name in flags})
    scale = model.lora_alpha / model.lora_rank if model.tuner_type == "lora" else 1
    return UPDATE_SIZES[model.tuner_type] * hidden**0.5 / scale / GRADIENT_NORM
