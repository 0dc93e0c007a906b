import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.command import REWARDS, read_lines, train
from tests.support.replay import assert_replays, backpropagate, load, update_errors
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def bf16_model(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("bf16"), "qwen3", tie_word_embeddings=True)
    load(folder).bfloat16().save_pretrained(folder)
    return folder


def sampled(run):
    return [(row["group"], row["row"], row["completion_ids"]) for row in read_lines(run / "completions.jsonl")]


def test_the_optimizer_flags_mean_what_they_do_in_transformers(model, tmp_path):
    flags = {"weight_decay": 0.3, "lr_scheduler_type": "cosine", "warmup_ratio": 0.3, "max_grad_norm": 0}
    adam = {"adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 0.1, "learning_rate": 0.01}
    assert_replays(train(model, tmp_path, ranks=2, max_steps=4, **flags, **adam))


def test_the_replay_notices_one_wrong_tensor(model, tmp_path):
    run = train(model, tmp_path, max_steps=1)
    assert_replays(run)
    name, path = "model.layers.1.input_layernorm.weight", run / "checkpoint-1/model.safetensors"
    tensors = load_file(path)
    tensors[name] = (tensors[name] + load_file(model / "model.safetensors")[name]) / 2
    save_file(tensors, path)
    with pytest.raises(AssertionError, match=name):
        assert_replays(run)


def test_the_seed_decides_the_samples_and_the_layout_does_not(model, tmp_path):
    one = sampled(train(model, tmp_path / "one", max_steps=2))
    assert sampled(train(model, tmp_path / "two", ranks=2, max_steps=2, per_device_train_batch_size=1)) == one
    assert sampled(train(model, tmp_path / "other", max_steps=2, seed=43)) != one
    assert len({tuple(ids) for _, _, ids in one}) > len(one) / 2  # although the generation config says top_k 1


def test_a_random_reward_is_drawn_once_and_shared(model, tmp_path):
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2, "vllm_tensor_parallel_size": 2}
    assert_replays(train(model, tmp_path, ranks=4, reward_funcs="unrepeatable", use_vllm=True, max_steps=2, **sizes))


def test_a_plugin_that_turns_gradients_off_changes_nothing(model, tmp_path):
    (at_import := tmp_path / "plugin.py").write_text("import torch\ntorch.set_grad_enabled(False)")
    flags = {"external_plugins": [REWARDS, at_import], "reward_funcs": "turns_gradients_off"}
    assert_replays(train(model, tmp_path, max_steps=2, **flags))


def test_a_zero_gradient_still_steps_the_optimizer(model, tmp_path):
    run = train(model, tmp_path, reward_funcs="constant", beta=0, weight_decay=0.5, max_steps=1)
    (line,) = read_lines(run / "logging.jsonl")
    assert (line["grad_norm"], line["frac_reward_zero_std"]) == (0, 1)
    torch.testing.assert_close(load(run / "checkpoint-1").lm_head.weight, load(model).lm_head.weight * (1 - 0.1 * 0.5))


def test_the_run_folder_holds_what_the_docs_promise(model, tmp_path):
    flags = {"max_steps": None, "num_train_epochs": 2, "global_batch_size": 9, "logging_steps": 3, "save_steps": 4}
    run = train(model, tmp_path, ranks=2, system="Be brief.", report_to=None, **flags)  # 14 prompts, 3 a step
    names = {"args.json", "logging.jsonl", "completions.jsonl", "runs", ".lock", "checkpoint-4", "checkpoint-5"}
    assert {path.name for path in run.iterdir()} - {"logs", "warnings.jsonl"} == names

    args = json.loads((run / "args.json").read_text())
    resolved = {"max_steps": 5, "global_batch_size": 12, "use_vllm": False, "tuner_type": "full", "epsilon": 0.2}
    assert {name: args[name] for name in resolved} == resolved

    log, rows = read_lines(run / "logging.jsonl"), read_lines(run / "completions.jsonl")
    assert [line["step"] for line in log] == [1, 3, 5]
    assert set(log[1]) == {
        *("step", "loss", "grad_norm", "grad_norm_max", "learning_rate", "kl", "entropy", "epoch"),
        *("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"),
        *("reward", "reward_std", "frac_reward_zero_std", "rewards/checksum/mean", "rewards/checksum/std"),
        *(
            "rewards/checksum/errors",
            "rewards/checksum/unscored_ratio",
            "completions/min_length",
            "completions/max_length",
        ),
        *("completions/mean_length", "completions/clipped_ratio", "rollout/logprob_gap", "sync/bytes", "train/tokens"),
        *("rollout/idle_time", "rollout/preemptions", "rollout/decode_steps", "rollout/frac_low_occupancy"),
        *("time/step", "time/sync", "time/sample", "time/reward", "time/train", "memory/peak_gib"),
    }
    window = [row for row in rows if row["step"] in (2, 3)]
    assert log[1]["reward"] == pytest.approx(sum(row["reward"] for row in window) / 24)
    assert log[1]["completions/mean_length"] == pytest.approx(sum(len(row["completion_ids"]) for row in window) / 24)
    assert log[1]["sync/bytes"] == 0  # each sampler uses its rank's own weights
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    assert len({row["group"] for row in rows}) == 15
    assert all("Be brief." in row["prompt"] for row in rows)

    tokenizer = AutoTokenizer.from_pretrained(run / "checkpoint-5")
    assert tokenizer.decode(rows[0]["prompt_ids"]) == rows[0]["prompt"]
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (run / "checkpoint-5" / name).read_bytes() == (model / name).read_bytes()


def test_bf16_at_learning_rate_zero_leaves_every_bit_as_it_was(bf16_model, tmp_path):
    run = train(bf16_model, tmp_path, ranks=2, torch_dtype="bfloat16", learning_rate=0, max_steps=1)
    saved = load_file(run / "checkpoint-1/model.safetensors")
    torch.testing.assert_close(saved, load_file(bf16_model / "model.safetensors"), atol=0, rtol=0)


def test_float32_masters_add_up_updates_that_bf16_would_lose(bf16_model, tmp_path):
    # Each step shrinks the matrices by 0.1%, and bf16 rounds away anything under 0.2%.
    flags = {"reward_funcs": "constant", "beta": 0, "weight_decay": 0.01, "max_completion_length": 1}
    run = train(bf16_model, tmp_path, torch_dtype="bfloat16", max_steps=8, save_steps=8, **flags)
    before, after = (load(folder).lm_head.weight for folder in (bf16_model, run / "checkpoint-8"))
    assert (after.norm() / before.norm()).item() == pytest.approx(0.999**8, abs=1e-3)


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)], ids=["cpu-tp2", "cuda"])
def test_bf16_gradients_are_near_those_of_float32_transformers(bf16_model, tmp_path, ranks):
    # A step large enough to show above bf16's rounding of the weights. Adam's first step is lr * g / (|g| + eps).
    step = {"learning_rate": 1e6, "adam_epsilon": 1e3, "max_grad_norm": 0, "max_steps": 1}
    sizes = {"ranks": ranks, "tensor_model_parallel_size": ranks, "use_vllm": False}
    run = train(bf16_model, tmp_path, torch_dtype="bfloat16", **step, **sizes)
    start, expected = load(bf16_model), load(bf16_model)
    backpropagate(expected, start, read_lines(run / "completions.jsonl"), json.loads((run / "args.json").read_text()))
    torch.optim.SGD(expected.parameters(), lr=1e3).step()
    assert max(update_errors(start, expected, load(run / "checkpoint-1")).values()) < 0.1


def test_a_float32_run_from_a_bf16_model_saves_float32(bf16_model, tmp_path):
    run = train(bf16_model, tmp_path, max_steps=1)
    assert_replays(run)
    assert (run / "checkpoint-1/config.json").read_bytes() == (bf16_model / "config.json").read_bytes()
    assert {tensor.dtype for tensor in load_file(run / "checkpoint-1/model.safetensors").values()} == {torch.float32}


def test_a_tied_checkpoint_that_also_ships_its_head_trains_with_vllm(bf16_model, tmp_path):
    model = shutil.copytree(bf16_model, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, model / "model.safetensors")
    assert_replays(train(model, tmp_path, use_vllm=True, max_steps=2))
