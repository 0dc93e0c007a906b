"""Whole runs of each variant equal plain transformers on the same completions."""

import json
from contextlib import redirect_stderr
from io import StringIO

import pytest

from hybrid_grpo.cli.main import main
from tests.support.command import REWARDS, hybrid_grpo, read_lines, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.replay import assert_replays, load
from tests.support.tiny import write_tiny_model

TP, DP = {"ranks": 2, "tensor_model_parallel_size": 2}, {"ranks": 2, "tensor_model_parallel_size": 1}
PP = {"ranks": 2, "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 2}
SMALL = {"global_batch_size": 8, "micro_batch_tokens": 50}
# Two batches, each trained on twice, and then the start of the next generation.
REUSE = SMALL | {"num_iterations": 2, "steps_per_generation": 2, "max_steps": 5, "epsilon": 0.02, "epsilon_high": 0.03}
PLUGIN = """
def rarely(completion_ids):
    return [float(sum(ids) % 7 == 0) for ids in completion_ids]

def breaks_in_step_3(completion_ids, trainer_state):
    return [sum(ids) / (2 - trainer_state.global_step) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return [REWARDS, tmp_path / "plugin.py"]


def logged(run, name):
    return [line[name] for line in read_lines(run / "logging.jsonl")]


@pytest.mark.parametrize("layout", [TP, DP], ids=["tp2", "dp2"])
@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo"])
def test_each_loss_type_on_reused_batches_with_overlong_completions_filtered(model, tmp_path, loss_type, layout):
    run = train(model, tmp_path, loss_type=loss_type, overlong_filter=True, **REUSE, **layout)
    assert_replays(run)
    rows = read_lines(run / "completions.jsonl")
    assert [row["steps"] for row in rows] == [[1, 3]] * 8 + [[2, 4]] * 8 + [[5, 7]] * 8
    assert {(row["finish_reason"], *set(row.get("loss_mask", [1]))) for row in rows} == {("stop", 1), ("length", 0)}
    clipped = [share > 0 for share in logged(run, "clip_ratio/region_mean")]
    assert (clipped[0], any(clipped), clipped[4]) == (False, loss_type != "sapo", False)
    assert [seconds > 0 for seconds in logged(run, "time/sample")] == [True, False, False, False, True]
    copied = 2 * 4 * load(model).num_parameters() if layout is TP else 0  # whole ranks share their weights
    assert logged(run, "sync/bytes")[1:] == [0, 0, 0, copied]


VARIANTS = {
    "gspo": REUSE | TP | {"importance_sampling_level": "sequence", "sequence_parallel": True},
    "gspo-token": REUSE | PP | {"importance_sampling_level": "sequence_token", "overlong_filter": True},
    "gspo-on-policy-triton": SMALL | {"importance_sampling_level": "sequence", "loss_backend": "triton"},
    "asymmetric-clip-triton": REUSE | {"loss_backend": "triton", "max_steps": 3},
    "lora": REUSE | TP | {"tuner_type": "lora", "loss_type": "dapo", "overlong_filter": True},
    "delta-inside-the-clip": REUSE | {"delta": 1.01},
    "delta-and-trl-kl": REUSE | {"delta": 1.05, "use_bias_correction_kl": True},
    "rloo": REUSE | DP | {"advantage_estimator": "rloo", "overlong_filter": True, "max_steps": 6},
    "reinforce++": SMALL | PP | {"advantage_estimator": "reinforce_plus_plus"},
    "batch-scale": SMALL | {"scale_rewards": "batch", "generation_batch_size": 13, "max_steps": 4},
    "gdpo": SMALL | {"scale_rewards": "gdpo", "reward_funcs": ["checksum", "unrepeatable"], "reward_weights": [1, 3]},
    "rollout-correction": REUSE
    | {"rollout_importance_sampling_mode": "sequence_truncate", "rollout_importance_sampling_threshold": 0.5},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant(model, tmp_path, name):
    assert_replays(train(model, tmp_path, **VARIANTS[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{}, {"importance_sampling_level": "sequence"}, {"loss_type": "sapo"}], ids=str)
def test_reused_batches_on_cuda(model, tmp_path, flags):
    assert_replays(train(model, tmp_path, use_vllm=False, overlong_filter=True, **REUSE, **flags))


def test_dynamic_sampling_trains_on_groups_whose_rewards_differ(model, tmp_path, plugins):
    flags = {"external_plugins": plugins, "reward_funcs": "rarely", "dynamic_sample": True, "max_resample_times": 9}
    run = train(model, tmp_path, **flags, **SMALL, **DP)
    assert_replays(run)
    rows = read_lines(run / "completions.jsonl")
    assert all(row["advantage"] for row in rows) and len({row["group"] for row in rows}) == 6
    assert max(logged(run, "dynamic_sample/rounds")) > 1 and max(logged(run, "frac_reward_zero_std")) > 0


@pytest.mark.parametrize(("layout", "phi"), [(TP, False), (DP, True), (PP, False)], ids=["tp2", "dp2-phi", "pp2"])
def test_chord_mixes_in_the_cross_entropy_of_demonstrations(model, tmp_path, layout, phi):
    rows = [{"prompt": f"Say {i}", "response": "this " * i + "one"} for i in range(3)]
    (dataset := tmp_path / "sft.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"chord_sft_dataset": dataset, "chord_sft_global_batch_size": 3, "chord_enable_phi_function": phi}
    run = train(
        model, tmp_path, chord_mu_warmup_steps=1, chord_mu_decay_steps=2, max_steps=4, **flags, **SMALL, **layout
    )
    assert_replays(run)
    assert logged(run, "chord/mu") == pytest.approx([0, 0.9, 0.475, 0.05])


def test_a_reward_that_fails_stops_the_run_after_saving_the_last_step(model, tmp_path, plugins):
    flags = {"external_plugins": plugins, "reward_funcs": "breaks_in_step_3", "save_steps": 100}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2")
    assert (outcome.status, "ZeroDivisionError" in outcome.output) == (2, True), outcome.output
    assert [path.name for path in (tmp_path / "run").glob("checkpoint-*")] == ["checkpoint-2"]


def train_with_new_entries(words):
    from hybrid_grpo.algorithm import advantages, losses

    linear = losses.PolicyTerm(lambda logprobs, ratios, gains, settings: -gains * ratios, lambda _: (0, 9), ())
    losses.LOSS_TYPES["new"] = losses.LossType(linear, lambda lengths, _: [1.0] * len(lengths))
    advantages.ESTIMATORS["new"] = advantages.Estimator(lambda rewards: rewards, "none", kl_in_reward=False)
    with redirect_stderr(StringIO()):
        return main(words)


def test_a_new_loss_type_or_estimator_is_one_table_entry(model, tmp_path):
    words = train_words(model, tmp_path, loss_type="new", advantage_estimator="new", max_steps=1)
    assert in_fresh_process(train_with_new_entries, words) == 0
    rows = read_lines(tmp_path / "run/completions.jsonl")
    expected = -sum(row["reward"] * len(row["completion_ids"]) for row in rows)
    assert logged(tmp_path / "run", "loss") == pytest.approx([expected])
