"""Stop words, the entropy bonus, a minimum learning rate, intervals, and evaluation's own sampling flags."""

import json

import pytest

from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.replay import assert_replays
from tests.support.tiny import tiny_tokenizer, write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def completions(run):
    return [(row["completion_ids"], row["finish_reason"]) for row in read_lines(run / "completions.jsonl")]


def test_all_samplers_stop_at_the_token_that_completes_a_word(model, servers, tmp_path):
    tokenizer, flags = tiny_tokenizer(), {"max_steps": 1, "max_completion_length": 16}
    free = completions(train(model, tmp_path / "free", **flags))
    pairs = (tokenizer.decode(ids[at : at + 2]) for ids, _ in free for at in range(len(ids) - 2))
    words = [pair for pair in pairs if pair.isascii() and pair.isalnum()][:3]  # each spans two tokens

    def cut(ids, reason):
        ends = [end for end in range(len(ids) + 1) if any(word in tokenizer.decode(ids[:end]) for word in words)]
        return (ids[: ends[0]], "stop") if ends else (ids, reason)

    expected = [cut(*each) for each in free]
    assert expected != free
    samplers = {"transformers": {}, "vllm": layout(2, tp=2, vllm_tp=2), "server": servers().flags}
    for name, sampler in samplers.items():
        run = train(model, tmp_path / name, stop_words=words, **flags | sampler)
        assert completions(run) == expected, name
        assert_replays(run)


def test_a_base_model_stops_at_the_end_of_its_turn(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    flags = {"max_steps": 1, "max_completion_length": 150, "temperature": 2, "beta": 0}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags))
    assert "Completions also end at <|im_end|>" in outcome.output
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    ended = [(ids, reason) for ids, reason in completions(tmp_path / "run") if end in ids]
    assert ended and all(ids.index(end) == len(ids) - 1 and reason == "stop" for ids, reason in ended)


@pytest.mark.parametrize(
    "flags",
    [
        layout(2, tp=2, loss_backend="triton", min_lr=0.02),
        layout(1, tuner_type="lora", importance_sampling_level="sequence", num_iterations=3, min_lr_rate=0.3),
    ],
    ids=["triton-tp2", "lora-gspo"],
)
def test_an_entropy_bonus_and_a_minimum_learning_rate_replay(model, tmp_path, flags):
    """With no KL term, groups whose rewards are all equal still get the bonus."""
    flags = flags | {"entropy_coef": 0.5, "beta": 0, "lr_scheduler_type": "cosine_with_min_lr"}
    assert_replays(train(model, tmp_path, reward_funcs="flat_for_even_rows", **flags))


def test_shares_of_the_run_and_a_longer_evaluation(model, tmp_path):
    flags = {"max_steps": 5, "save_steps": 0.5, "logging_steps": 0.4, "eval_steps": 0.7, "max_completion_length": 2}
    flags |= {"val_dataset": tmp_path / "prompts.jsonl", "eval_max_completion_length": 300, "eval_top_p": 1e-6}
    run = train(model, tmp_path, use_vllm=True, **flags)
    log = read_lines(run / "logging.jsonl")
    assert [line["step"] for line in log if "loss" in line] == [1, 2, 4, 5]
    assert [line["step"] for line in log if "eval_reward" in line] == [4, 5]
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-5"]
    assert json.loads((run / "args.json").read_text())["vllm_max_model_len"] > 300
    texts = [{each["text"] for each in row["completions"]} for row in read_lines(run / "eval_completions.jsonl")]
    assert {len(row) for row in texts} == {1}  # that top-p is greedy
    assert max(len(text) for (text,) in texts) > 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"save_strategy": "epoch", "split_dataset_ratio": 0.1}, {"save_steps": 2, "eval_steps": 2}),
        ({"save_strategy": "no", "logging_strategy": "epoch"}, {"save_steps": 10, "logging_steps": 3}),
        ({"eval_strategy": "no", "eval_steps": 3, "split_dataset_ratio": 0.5}, {"eval_steps": None}),
        ({"save_steps": 1.5}, "--save_steps can't be '1.5'"),
        ({"eval_steps": 0}, "--eval_steps can't be '0'"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "needs either --min_lr or --min_lr_rate"),
        ({"stop_words": ""}, "--stop_words can't be ''"),
    ],
)
def test_strategies_become_steps_and_mistakes_are_refused(model, tmp_path, flags, expected):
    outcome = hybrid_grpo(train_words(model, tmp_path, dry_run=True, max_steps=10, **flags))
    if isinstance(expected, str):
        assert (outcome.status, expected in outcome.output) == (2, True), outcome.output
    else:
        settings, _ = json.JSONDecoder().raw_decode(outcome.output, outcome.output.index("{"))
        assert {name: settings[name] for name in expected} == expected
