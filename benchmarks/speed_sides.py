"""TRL, this trainer and another commit of it, through the same script. Call each in a process of its own."""

import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer, TrainerCallback

from benchmarks.speed_cases import Case, prompt_rows, shared_arguments, varied
from benchmarks.speed_meter import Meter

type Figures = dict[str, float]


def run(
    side: str | Path, case: Case, model: Path, steps: int, cpu_seconds: bool, pause: Callable[[], object] = lambda: None
) -> Figures:
    """Time `steps` steps, after one that is not timed. `side` is a key of SIDES, or the files of another commit."""
    train = _ours_from(side) if isinstance(side, Path) else SIDES[side]
    meter, lengths = Meter(case.on_gpu, cpu_seconds, pause), set()

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.update(map(len, completion_ids))
        return varied(completions)

    with TemporaryDirectory() as scratch:
        arguments = shared_arguments(case, Path(scratch), steps + 1)
        tokens = train(case, model, arguments, prompt_rows(case, model, steps + 1), reward, meter)
    assert lengths == {case.completion_tokens}, f"{side} sampled completions of {sorted(lengths)} tokens"
    return meter.result() | {"computed_tokens": tokens}


def _ours(case: Case, model: Path, arguments: dict[str, Any], rows: list[Any], reward: Any, meter: Meter) -> float:
    from hybrid_grpo import GRPOConfig, GRPOTrainer
    from hybrid_grpo.checkpoint.save import Checkpointer
    from hybrid_grpo.reporting.logger import RunLogger

    timed = RunLogger.timed

    def also_timed(logger: RunLogger, phase: str) -> Any:
        return meter.phase(phase) if phase in ("sample", "reward") else timed(logger, phase)

    trainer = GRPOTrainer(str(model), reward, GRPOConfig(**arguments), rows)
    # The last step would be saved, whatever the arguments say.
    with (
        patch.object(RunLogger, "timed", also_timed),
        patch.object(Checkpointer, "save_if_due", lambda _: meter.end_step()),
    ):
        trainer.train()
    return trainer.state.log_history[-1]["train/tokens"]


def _ours_from(tree: Path) -> Callable[..., float]:
    """Return another commit's `_ours`, which knows that commit's internals. It gets our case and our meter."""
    sys.path[:0] = [str(tree), str(tree / "kernels")]
    for package in ("hybrid_grpo", "hybrid_grpo_kernels"):
        assert Path(find_spec(package).origin).is_relative_to(tree), f"{package} would not be that of {tree.name}"
    return runpy.run_path(str(tree / "benchmarks/speed_sides.py"))["SIDES"]["ours"]


def _trl(case: Case, model: Path, arguments: dict[str, Any], rows: list[Any], reward: Any, meter: Meter) -> float:
    sys.modules.setdefault("vllm", None)  # TRL would import it unused, and that would count as its memory
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    shapes = set()

    class Timed(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            with meter.phase("sample"):
                return super()._generate(*args, **kwargs)

        def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
            with meter.phase("reward"):
                return super()._calculate_rewards(*args, **kwargs)

        def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            shapes.add((*inputs["prompt_ids"].shape, inputs["completion_ids"].shape[1]))
            return super().compute_loss(model, inputs, *args, **kwargs)

    class EndOfStep(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            meter.end_step()

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.eos_token = tokenizer.pad_token  # TRL needs one, and is told below never to draw it
    config = GRPOConfig(
        **arguments, generation_kwargs={"min_new_tokens": case.completion_tokens}, use_liger_kernel=case.on_gpu
    )
    dataset = Dataset.from_list(rows)
    Timed(str(model), reward, config, dataset, processing_class=tokenizer, callbacks=[EndOfStep()]).train()
    ((sequences, prompt, completion),) = shapes
    assert (prompt, completion) == (case.prompt_tokens, case.completion_tokens), "TRL trained on other lengths"
    return case.groups * sequences * (prompt + completion)


SIDES: dict[str, Callable[..., float]] = {"trl": _trl, "ours": _ours}
