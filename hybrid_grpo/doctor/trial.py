"""A tiny run on all ranks, through the code that a real one takes."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.doctor import reward
from hybrid_grpo.doctor.comparison import LIMITS, against_transformers, read_lines
from hybrid_grpo.doctor.records import Finding, Visit
from hybrid_grpo.doctor.tiny import write_tiny_model
from hybrid_grpo.job import prepare
from hybrid_grpo.reporting.run_folder import LOG
from hybrid_grpo.trainer import train

GENERATIONS = 4
FLAGS = {
    "tuner_type": "full",
    "max_steps": 2,
    # With an epsilon of 1, Adam's update is proportional to the gradient, so the weights show the gradient's size.
    "adam_epsilon": 1,
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "loss_type": "grpo",
    "temperature": 0.7,
    "beta": 0.3,
    "num_generations": GENERATIONS,
    "max_completion_length": 8,
    "external_plugins": [reward.__file__],
    "reward_funcs": [reward.spread.__name__],
    "pipeline_model_parallel_size": 1,
    "log_completions": True,
    "logging_steps": 1,
    "save_steps": 1,
    "report_to": ["none"],
}


def check_training(visit: Visit) -> Iterator[Finding]:
    if visit.world.is_main:
        write_tiny_model(visit.folder / "model", "qwen3", head_dim=64)
        rows = [{"prompt": f"Row {row}" + " and on" * (row % 4)} for row in range(2 * visit.world.size + 2)]
        (visit.folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    visit.world.barrier()
    yield from run_and_compare(visit, "local")


def run_and_compare(visit: Visit, transformer_impl: str) -> Iterator[Finding]:
    world, run, has_vllm = visit.world, visit.folder / transformer_impl, find_spec("vllm") is not None
    tp_size = 2 if has_vllm and world.local_size % 2 == 0 else 1
    flags = FLAGS | {
        "model": str(visit.folder / "model"),
        "dataset": [str(visit.folder / "prompts.jsonl")],
        "output_dir": str(run),
        "torch_dtype": visit.settings.torch_dtype,
        "transformer_impl": transformer_impl,
        "global_batch_size": GENERATIONS * (world.size // tp_size + 1),  # every replica has work
        "tensor_model_parallel_size": tp_size,
        "use_vllm": has_vllm,
    }
    if has_vllm:
        eager = visit.settings.vllm_enforce_eager
        flags |= {"vllm_tensor_parallel_size": tp_size, "vllm_kv_cache_gb": 0.05, "vllm_enforce_eager": eager}
    with world.agreeing():
        job = prepare(Settings.from_flat(flags), world.size, world.local_size)
    train(world, job)
    if world.is_main:
        yield _sharing(run, f"TP {tp_size} x DP {world.size // tp_size}, {'vLLM' if has_vllm else 'transformers'}")
        yield Finding.of_errors("against transformers", against_transformers(run), LIMITS[visit.settings.torch_dtype])


def _sharing(run: Path, layout: str) -> Finding:
    copied = sum(line["sync/bytes"] for line in read_lines(run / LOG))
    text = f"{FLAGS['max_steps']} steps on {layout}, with {copied:.0f} bytes of weights copied to the sampler"
    return Finding(text, "FAILED" if copied else "ok")
