"""A script in TRL's shape, which teaches a chat model to answer a sum with the number alone.

python examples/trl_script.py MODEL OUTPUT_DIR [STEPS]

`torchrun` and `accelerate launch` run it on several GPUs.
"""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybrid_grpo import GRPOConfig, GRPOTrainer


def is_right(completions: list[list[dict[str, str]]], total: list[int]) -> list[float]:
    return [float(turns[0]["content"].strip() == str(right)) for turns, right in zip(completions, total, strict=True)]


def brevity(completion_ids: list[list[int]]) -> list[float]:
    return [1 / len(ids) for ids in completion_ids]


name, output_dir, *steps = sys.argv[1:]
pairs = [(a, b) for a in range(10, 30) for b in range(10, 30)]
rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b} for a, b in pairs]
trainer = GRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained(name),
    processing_class=AutoTokenizer.from_pretrained(name),
    reward_funcs=[is_right, brevity],
    args=GRPOConfig(
        output_dir,
        reward_weights=[1.0, 0.5],
        learning_rate=2e-5,
        max_completion_length=16,
        max_steps=int(steps[0]) if steps else 50,
        logging_steps=1,
    ),
    train_dataset=Dataset.from_list(rows),
)
trainer.train()
trainer.save_model(f"{output_dir}/final")
