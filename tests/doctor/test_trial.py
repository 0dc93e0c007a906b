"""The trial run takes a recipe's shape and layout, and its bfloat16 limits find the faults that are put in its way."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from hybrid_grpo.cli.doctor import COMMAND
from hybrid_grpo.doctor import training, trial
from hybrid_grpo.doctor.checks import CHECKS, time_limit
from hybrid_grpo.doctor.comparison import CPU, MISSED, NORM, SAMPLER_MEAN, UPDATE
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.tiny import write_description
from hybrid_grpo.planning.hardware import GIB
from tests.doctor.test_doctor import failed, lines, only
from tests.planning.published import QWEN_30B_A3B, QWEN_72B, write_config
from tests.support.command import run_here
from tests.support.fp8 import QUANTIZATION, SIZES
from tests.support.ranks import in_fresh_process
from tests.support.tiny import tiny_config

RECIPES = Path(__file__).parents[2] / "launch"


def trial_alone(words, ranks, fault):
    """The ranks are forked, and so inherit the fault."""
    only("ranks", "disk", "job", "training", "comparison")
    if fault:
        fault()
    return run_here(["doctor", *map(str, words)], {"NPROC_PER_NODE": str(ranks)})


def doctor(folder, *words, ranks=1, fault=None):
    return in_fresh_process(trial_alone, ["--output_dir", folder, *words], ranks, fault)


def write_recipe(folder, family="qwen2", changes=None, **keys):
    """Its model has a config.json and nothing else, and its dataset and reward don't exist."""
    tiny_config(family, num_hidden_layers=12, **changes or {}).save_pretrained(folder / "model")
    values = {"model": str(folder / "model"), "dataset": ["absent.jsonl"], "reward_funcs": ["absent"]}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(values | {"max_completion_length": 64} | keys))
    return folder / "recipe.yaml"


def keep_the_first_adapter():
    from hybrid_grpo.rollout.vllm.weights import AdapterSlot

    AdapterSlot.apply_lora_scale = lambda slot: [factor.data.zero_() for factor in slot.factors.tensors.values()]


def scale_the_samplers_adapter_a_fifth_too_little():
    from hybrid_grpo.rollout.vllm.weights import AdapterSlot

    def apply_lora_scale(slot):
        original(slot)
        for name, factor in slot.factors.tensors.items():
            factor.data.mul_(0.8 if "lora_B" in name else 1)

    original, AdapterSlot.apply_lora_scale = AdapterSlot.apply_lora_scale, apply_lora_scale


def lose_a_tenth_of_the_gradient():
    from hybrid_grpo.parallel.model.linear import FrozenLinear

    def add(*args):
        outputs, bias = original(*args)
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: 0.9 * gradient)
        return outputs, bias

    original, FrozenLinear.__call__ = FrozenLinear.__call__, add


@pytest.mark.parametrize(
    ("fault", "over"),
    [
        (keep_the_first_adapter, {SAMPLER_MEAN, MISSED}),
        (scale_the_samplers_adapter_a_fifth_too_little, {MISSED}),
        (lose_a_tenth_of_the_gradient, {NORM, UPDATE}),
    ],
)
def test_the_bfloat16_limits_find_a_fault(tmp_path, fault, over):
    outcome = doctor(tmp_path, fault=fault)
    assert outcome.status == 1 and failed(outcome.output) == ["comparison"], outcome.output
    (line,) = lines(outcome.output, "FAILED", "comparison")
    assert over <= set(re.findall(r"[:,] ([a-z -]+) \S+ \(over", line)), line


def copy_the_weights():
    from hybrid_grpo import engines

    engines._shares_weights = lambda *_: False


def test_a_run_that_copies_weights_which_it_could_share_fails(tmp_path):
    outcome = doctor(tmp_path, fault=copy_the_weights)
    assert "weights copied to the sampler" in lines(outcome.output, "FAILED", "training")[0], outcome.output


def test_a_recipes_pipeline_gets_a_layer_for_each_stage_and_its_own_lora(tmp_path):
    keys = {"pipeline_model_parallel_size": 3, "lora_rank": 4, "target_modules": ["v_proj"], "use_vllm": False}
    outcome = doctor(
        tmp_path, "--config", write_recipe(tmp_path, "llama", **keys), "--torch_dtype", "bfloat16", ranks=3
    )
    assert outcome.status == 0 and "with 3 layers" in lines(outcome.output, "ok", "job")[0], outcome.output
    assert "LoRA in bfloat16 on TP 1 x PP 3 x DP 1; transformers' sampler" in outcome.output
    assert lines(outcome.output, "ok", "comparison")


def test_a_recipe_tunes_experts_in_full_beside_its_future_output_folder(tmp_path):
    keys = {"train_type": "full", "expert_model_parallel_size": 2, "output_dir": str(tmp_path / "not/yet")}
    path = write_recipe(tmp_path, "qwen3_moe", sleep_level=2, **keys)
    outcome = in_fresh_process(trial_alone, ["--config", path], 2, None)
    assert outcome.status == 0 and lines(outcome.output, "ok", "comparison"), outcome.output
    assert "full tuning in float32 on TP 1 x PP 1 x DP 2, EP 2; vLLM at TP 1, weights copied" in outcome.output
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model", "recipe.yaml"]


# In each, the first two layers are alike. The recurrence has the published models' heads.
MIXED_LAYERS = {
    "qwen3_5": {
        "layer_types": ["linear_attention"] * 9 + ["full_attention"] * 3,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
    },
    "gemma3": {"layer_types": ["sliding_attention"] * 11 + ["full_attention"]},
    "glm4_moe": {"first_k_dense_replace": 3},
}


@pytest.mark.parametrize(
    ("family", "tuner"),
    [
        ("qwen3_5", "lora"),
        ("gemma3", "full"),
        ("glm4_moe", "full"),
        # With vLLM and its CUDA graphs, in bfloat16.
        pytest.param("qwen3_5", "lora", marks=pytest.mark.gpu, id="qwen3_5-cuda"),
        pytest.param("gemma3", "lora", marks=pytest.mark.gpu, id="gemma3-cuda"),
    ],
)
def test_a_trials_two_layers_have_both_of_the_models_kinds(tmp_path, family, tuner):
    words = ["--config", write_recipe(tmp_path, family, MIXED_LAYERS[family], tuner_type=tuner)]
    outcome = doctor(tmp_path, *words)
    assert outcome.status == 0 and lines(outcome.output, "ok", "comparison"), outcome.output
    choice = trial.choose_for_recipe(COMMAND.parse(list(map(str, words))), 1, 1)
    assert len(set(write_description(tmp_path / "trial", choice.config).layers)) == 2


def test_an_fp8_checkpoint_is_tried_with_quantised_random_weights(tmp_path):
    outcome = doctor(
        tmp_path, "--config", write_recipe(tmp_path, "qwen3", SIZES | {"quantization_config": QUANTIZATION})
    )
    assert outcome.status == 0 and lines(outcome.output, "ok", "comparison"), outcome.output
    assert "scales by row, not by block" in outcome.output


def test_a_recipe_with_too_few_ranks_fails_and_its_shape_is_still_tried(tmp_path):
    path = write_recipe(tmp_path, tensor_model_parallel_size=4, lora_rank=4, use_vllm=False)
    outcome = doctor(tmp_path, "--config", path)
    assert outcome.status == 1 and failed(outcome.output) == ["job"], outcome.output
    assert "Set NPROC_PER_NODE=4" in lines(outcome.output, "FAILED", "job")[0]
    assert "not the recipe's" in lines(outcome.output, "ok", "job")[0] and lines(outcome.output, "ok", "comparison")
    (args,) = (json.loads(path.read_text()) for path in tmp_path.glob("doctor-*/run/args.json"))
    assert (args["lora_rank"], args["tensor_model_parallel_size"]) == (4, 1)


@pytest.fixture
def on_gpus(monkeypatch):
    """Plans for as many 80 GiB GPUs as there are ranks."""
    monkeypatch.setattr(trial.Cluster, "of", lambda _, ranks, local, dry_run: trial.Cluster(ranks, local, 80 * GIB))


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("qwen2.5-72b-lora-4gpu", 4, {"tensor_model_parallel_size": 4, "vllm_tensor_parallel_size": 4}),
        ("qwen2.5-72b-full-8gpu", 8, {"tensor_model_parallel_size": 8, "offload_optimizer": True, "save_steps": 2}),
        ("qwen2.5-72b-full-32gpu-16k", 32, {}),
        ("qwen3-30b-a3b-full-8gpu", 8, {"expert_model_parallel_size": 8}),
    ],
)
def test_the_layout_is_planned_for_the_whole_model(tmp_path, on_gpus, name, ranks, layout):
    model = write_config(tmp_path, *((QWEN_72B,) if "72b" in name else (QWEN_30B_A3B, "qwen3_moe")))
    choice = trial.choose_for_recipe(
        COMMAND.parse(["--config", str(RECIPES / f"{name}.yaml"), "--model", str(model)]), ranks, min(ranks, 8)
    )
    assert [each.verdict for each in choice.findings] == ["ok"] and layout.items() <= choice.flags.items()
    stages = choice.flags["pipeline_model_parallel_size"]
    assert choice.config["num_hidden_layers"] == max(stages, 2) and (stages > 1) == (ranks == 32)


def test_a_model_that_does_not_fit_one_gpu_is_tried_there_with_a_failure(tmp_path, on_gpus):
    choice = trial.choose_for_recipe(COMMAND.parse(["--model", str(write_config(tmp_path, QWEN_72B))]), 1, 1)
    assert [each.verdict for each in choice.findings] == ["FAILED", "ok"] and choice.config["hidden_size"] == 8192


@pytest.mark.parametrize(
    ("disk", "ram", "message"),
    [(5, 500, "writes 8 GiB.*larger disk"), (500, 12, r"comparison .* needs 1\d GiB of RAM")],
)
def test_a_shape_that_would_fill_the_machine_is_refused_before_weights_are_written(
    tmp_path, monkeypatch, disk, ram, message
):
    monkeypatch.setattr(training.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * GIB))
    monkeypatch.setattr(training, "node_memory", lambda: ram * GIB)
    settings = COMMAND.parse(["--model", str(write_config(tmp_path / "72b", QWEN_72B))])
    world = SimpleNamespace(is_main=True, size=1, local_size=1, device=CPU)
    with pytest.raises(UserError, match=message):
        list(training.check_job(SimpleNamespace(settings=settings, folder=tmp_path, world=world)))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_mistake_in_a_recipe_is_named_by_its_line(tmp_path):
    settings = COMMAND.parse(["--config", str(write_recipe(tmp_path, lora_rank=0))])
    with pytest.raises(UserError, match=r"recipe.yaml, line \d: lora_rank can't be"):
        trial.choose_for_recipe(settings, 1, 1)


def test_a_file_of_doctors_own_flags_still_sets_them_and_flags_win(tmp_path):
    (path := tmp_path / "doctor.yaml").write_text("torch_dtype: float32\nvllm_enforce_eager: true\ncheck_timeout: 9\n")
    settings = COMMAND.parse(["--config", str(path), "--check_timeout", "7"])
    flags = trial.choose_default(settings, 1).flags
    assert (flags["torch_dtype"], flags["tuner_type"], flags["vllm_enforce_eager"]) == ("float32", "full", True)
    assert {time_limit(name, settings) for name in CHECKS} == {7}


def test_by_default_vllm_compiles_and_has_the_time_for_it():
    settings = COMMAND.parse([])
    assert trial.choose_default(settings, 1).flags["vllm_enforce_eager"] is False
    assert (time_limit("memory", settings), time_limit("training", settings)) == (300, 1200)
