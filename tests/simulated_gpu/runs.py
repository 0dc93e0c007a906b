"""Small bfloat16 runs of the `train` command on the simulated GPUs."""

import json

from tests.support.command import train_words
from tests.support.simulated_gpu.launch import run_command
from tests.support.tiny import write_tiny_model

# Triton's interpreter takes milliseconds for every token and kernel. The second step samples from updated weights.
SMALL = {
    "torch_dtype": "bfloat16",
    "max_steps": 2,
    "num_generations": 3,
    "global_batch_size": 6,
    "per_device_train_batch_size": None,
    "max_completion_length": 4,
    "learning_rate": 0.5,
    "beta": 0,
    "use_vllm": True,
    "vllm_enforce_eager": True,
    "vllm_kv_cache_gb": 0.002,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
}
NO_VLLM = {"use_vllm": False, "vllm_enforce_eager": None, "vllm_kv_cache_gb": None}


def run(folder, family="qwen2", ranks=1, tied=False, plant=None, **flags):
    """Train in folder/run. Returns the command's outcome and each rank's counters."""
    model, dataset = folder / "model", folder / "digits.jsonl"
    if not model.exists():
        write_tiny_model(model, family, num_hidden_layers=2, tie_word_embeddings=tied)
    dataset.write_text("".join(json.dumps({"prompt": str(digit)}) + "\n" for digit in range(7)))
    return run_command(train_words(model, folder, **SMALL | {"dataset": dataset} | flags), ranks, plant)


def train(folder, **options):
    """Like `run`, for a run that must succeed."""
    outcome, counters = run(folder, **options)
    assert outcome.status == 0 and "Traceback" not in outcome.output, outcome.output
    return outcome, counters
