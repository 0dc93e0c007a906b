"""A script that reads a YAML recipe. Each rank writes what it saw to seen-<rank>.json."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import TrainerCallback
from trl import ModelConfig, TrlParser

from hybrid_grpo import GRPOConfig, GRPOTrainer
from tests.support.rewards import checksum


@dataclass
class Recipe(GRPOConfig):
    stop_at: int = 2


class AsksOnTheSecondRank(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if not state.is_world_process_zero:
            control.should_save, control.should_training_stop = True, state.global_step == args.stop_at

    def on_log(self, args, state, control, **others):
        seen["logged"].append(state.log_history[-1]["step"])

    def on_save(self, args, state, control, **others):
        seen["saved"].append(state.global_step)


config, model = TrlParser((Recipe, ModelConfig)).parse_args_and_config()
rows, seen = [{"prompt": f"Row {i}"} for i in range(6)], {"logged": [], "saved": []}
trainer = GRPOTrainer(model.model_name_or_path, checksum, config, rows, rows, callbacks=[AsksOnTheSecondRank])
seen["before"] = trainer.evaluate()["eval_reward"]
seen["steps"] = trainer.train().global_step
trainer.save_model()
trainer.accelerator.wait_for_everyone()
assert Path(config.output_dir, "model.safetensors").exists()
seen["after"] = trainer.evaluate()["eval_reward"]
Path(f"seen-{trainer.accelerator.process_index}.json").write_text(json.dumps(seen))
trainer.end()
