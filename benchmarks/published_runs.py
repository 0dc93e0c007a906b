"""Compares the planner's estimates of a step's time with step times that other trainers have published.

No constant of the time model was fitted to these runs, and they were made with other trainers, so an error mixes the
model's error with the difference between the trainers. What the publications leave open is assumed below.
"""

import argparse
from dataclasses import dataclass, field
from typing import Any

from benchmarks.rehearsal_cases import published_config
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.config import describe
from hybrid_grpo.planning.defaults import fill_defaults
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.planner import Plan, best_effort
from hybrid_grpo.planning.step_time import MEAN_LENGTH

PROMPT_TOKENS = 100  # assumed
FORWARD_PASSES = 2  # both trainers compute the old policy's log-probabilities, and the reference's


@dataclass(frozen=True)
class Run:
    trainer: str
    model: str
    gpus: int
    completion_tokens: int  # on average
    published: dict[str, float]  # seconds
    flags: dict[str, Any] = field(default_factory=lambda: {"tuner_type": "full", "global_batch_size": 2048})

    def plan(self, card: str) -> Plan:
        """Return the plan whose completions have this run's mean length. The planner chooses what is not published."""
        flags = {"model": self.model, "reward_funcs": ["format"], "use_vllm": True, "gpus": self.gpus, "gpu": card}
        flags["max_completion_length"] = round(self.completion_tokens / MEAN_LENGTH)
        asked, spec = Settings.from_flat(flags | self.flags), describe(published_config(self.model))
        cluster = Cluster.of(asked.hardware, 1, 1, dry_run=True)
        return best_effort(fill_defaults(asked, spec, cluster), spec, cluster, PROMPT_TOKENS)


def phases(step: float, generation: float, logprobs: float, training: float, sync: float | None) -> dict[str, float]:
    found = {"step": step, "generation": generation, "log-probabilities": logprobs, "training": training}
    return found if sync is None else found | {"sync": sync}


RUNS = (
    # NVIDIA's blog post "Reinforcement Learning with NVIDIA NeMo-RL: Megatron-Core Support for Optimized Training
    # Throughput".
    Run("NeMo-RL 0.3", "Llama-3.1-8B", 8, 795, phases(112, 58, 18, 28, 5)),
    Run("NeMo-RL 0.3", "Llama-3.1-70B", 64, 398, phases(147, 84, 18, 28, 14)),
    Run("NeMo-RL 0.3", "Qwen3-32B", 64, 3283, phases(213, 96, 40, 68, 7)),
    Run("NeMo-RL 0.3", "Qwen3-30B-A3B", 64, 3251, phases(167, 78, 23, 50, 12)),
    # One step of a log in eric-haibin-lin/verl-data, June 2025, with 117,548 tokens. The step is its phases' sum.
    Run(
        "verl, FSDP",
        "Qwen2.5-72B",
        8,
        117_548 // 320 - PROMPT_TOKENS,
        phases(153.2, 107.6, 9.7 + 8.4, 27.5, None),
        {
            "tuner_type": "lora",
            "lora_rank": 32,
            "global_batch_size": 320,
            "num_generations": 5,
            "vllm_enforce_eager": True,
            "vllm_tensor_parallel_size": 8,
        },
    ),
)


def estimated(plan: Plan) -> dict[str, float]:
    """Return the plan's seconds under the publications' names."""
    seconds = plan.seconds
    parts = (
        seconds.sampling,
        FORWARD_PASSES * seconds.reference,
        seconds.training + seconds.optimizer,
        seconds.switching,
    )
    return phases(sum(parts), *parts)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="H100", help="the card to assume, since none is recorded with the figures")
    card, names = parser.parse_args(argv).gpu, list(RUNS[0].published)
    print("Seconds: estimated / published (error)\n")
    print("| Run | Planned layout |", " | ".join(name.capitalize() for name in names), "|")
    print("| --- " * (2 + len(names)) + "|")
    for run in RUNS:
        plan = run.plan(card)
        ours, way = estimated(plan), plan.estimate.arrangement
        cells = [
            f"{ours[name]:.{ours[name] < 10:d}f} / {theirs:.0f} ({ours[name] / theirs - 1:+.0%})" if theirs else "-"
            for name in names
            for theirs in [run.published.get(name)]
        ]
        layout = f"{way.in_words(run.gpus)}; vLLM TP {way.sampler_tp}"
        print(f"| {run.model}, {run.gpus} GPUs, {run.trainer} | {layout} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
