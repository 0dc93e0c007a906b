"""Transformer Engine's layers against the local ones, and the fused optimizers against torch's. All need a GPU."""

import os
from importlib.machinery import PathFinder

import pytest

from hybrid_grpo.doctor.comparison import LIMITS, against_run
from tests.support.command import hybrid_grpo, layout, train, train_words
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.gpu
needs_engine = pytest.mark.skipif(not PathFinder.find_spec("transformer_engine"), reason="needs Transformer Engine")
IMPLEMENTATIONS = ("transformer_engine", "local")


@needs_engine
@pytest.mark.parametrize(("family", "dtype"), [("qwen2", "float32"), ("qwen3", "bfloat16"), ("qwen3_moe", "float32")])
def test_its_layers_give_the_local_layers_update(tmp_path, family, dtype):
    model, flags = write_tiny_model(tmp_path / "model", family), layout(1, torch_dtype=dtype, max_steps=1)
    runs = [train(model, tmp_path / each, transformer_impl=each, **flags) for each in IMPLEMENTATIONS]
    assert {name: error for name, error in against_run(*runs).items() if not error <= LIMITS[dtype][name]} == {}


@needs_engine
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_run_resumes_from_either_kind_of_layers_to_the_other(tmp_path, tuner):
    model = write_tiny_model(tmp_path / "model")
    flags = layout(1, tuner_type=tuner, gradient_checkpointing=True, resume_from_checkpoint="auto")
    for steps in (1, 2, 3):
        run = train(model, tmp_path, transformer_impl=IMPLEMENTATIONS[(steps - 1) % 2], max_steps=steps, **flags)
    assert_replays(run)


@pytest.mark.parametrize("package", ["transformer_engine", "apex"])
def test_a_run_resumes_from_a_fused_adam_to_torchs_and_back(tmp_path, package):
    if not PathFinder.find_spec(package):
        pytest.skip(f"needs {package}")
    model = write_tiny_model(tmp_path / "model")
    for steps, present in enumerate([{package}, set(), {package}], start=1):
        # The ranks are new interpreters, in which the others then can't be imported.
        absent = sorted({"transformer_engine", "apex"} - present)
        (site := tmp_path / f"site-{steps}").mkdir()
        (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
        words = train_words(model, tmp_path, max_steps=steps, resume_from_checkpoint="auto", use_vllm=False)
        outcome = hybrid_grpo(words, PYTHONPATH=os.pathsep.join([str(site), os.environ["PYTHONPATH"]]))
        assert outcome.status == 0, outcome.output
    assert_replays(tmp_path / "run")
