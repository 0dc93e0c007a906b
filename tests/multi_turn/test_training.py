"""Whole runs of several turns, replayed with plain transformers."""

import json
import shutil
import threading
from itertools import groupby
from pathlib import Path

import pytest

from hybrid_grpo import GRPOConfig, GRPOTrainer
from tests.multi_turn.scripted import call
from tests.multi_turn.templates import REWRITING
from tests.rollout.harness import needs_vllm
from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.replay import assert_replays
from tests.support.tiny import tiny_tokenizer, write_tiny_model

EPISODES = {
    "external_plugins": Path(__file__).with_name("plugin.py"),
    "reward_funcs": "episode_checksum",
    "multi_turn_scheduler": "echo",
    "max_turns": 3,
    "max_episode_length": 120,
    "max_steps": 2,
}

ENVIRONMENT = {
    "external_plugins": Path(__file__).with_name("environment.py"),
    "environment": "Adder",
    "reward_funcs": None,
    "max_turns": 3,
    "max_completion_length": 20,
    "max_episode_length": 400,
    "micro_batch_tokens": None,
    "max_length": 800,
    "max_steps": 2,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3")
    (folder / "chat_template.jinja").write_text(REWRITING)
    return folder


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A random model that calls tools, because some of its tokens are entire calls."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([call("add", **{key: number}) for key in ("amount", "size") for number in range(1, 20)])
    folder = tmp_path_factory.mktemp("caller")
    write_tiny_model(folder, "qwen3", vocab_size=len(tokenizer), max_position_embeddings=4096, num_hidden_layers=1)
    tokenizer.save_pretrained(folder)
    return folder


def assert_episodes(run, tool_text):
    """The model's turns have a loss, and all else is what the template writes between them."""
    rows, tokenizer = read_lines(run / "completions.jsonl"), tiny_tokenizer()
    between = set()
    for row in rows:
        tokens = zip(row["loss_mask"], row["completion_ids"], strict=True) if "loss_mask" in row else ()
        runs = [(kept, [token for _, token in part]) for kept, part in groupby(tokens, lambda pair: pair[0])]
        assert max(sum(kept for kept, _ in runs), 1) == row["rollout_infos"]["num_turns"]
        between |= {tokenizer.decode(ids) for kept, ids in runs if not kept}
    assert {row["rollout_infos"]["num_turns"] for row in rows} == {1, 2, 3}
    for reply in ("user\n10", tool_text):
        assert f"<|im_end|>\n<|im_start|>{reply}<|im_end|>\n<|im_start|>assistant\n<think>" in between
    assert "?<|im_end|>\n<|im_start|>assistant\n<think>" in between  # a prompt that the scheduler edited
    first = read_lines(run / "logging.jsonl")[0]
    written = [sum(row.get("loss_mask") or [1] * len(row["completion_ids"])) for row in rows if row["step"] == 1]
    assert first["completions/mean_length"] == pytest.approx(sum(written) / len(written))
    assert first["episodes/mean_turns"] > 1
    assert_replays(run)


def test_episodes_replay_with_transformers_and_eval_repeats_the_runs_evaluation(model, tmp_path):
    flags = {"val_dataset": tmp_path / "prompts.jsonl", "num_generations_eval": 2, "eval_steps": 2}
    run = train(model, tmp_path, **EPISODES, **flags, use_vllm=False, loss_type="dr_grpo", kl_in_reward=True)
    assert_episodes(run, "tool\n10")
    last = read_lines(run / "logging.jsonl")[-1]
    shared = {
        "val_dataset": flags["val_dataset"],
        "num_generations": 2,
        "temperature": 0.7,
        "max_completion_length": 10,
    }
    shared |= {name: value for name, value in EPISODES.items() if name != "max_steps"} | {"reward_funcs": "turns"}
    words = [word for name, value in shared.items() for word in (f"--{name}", value)]
    outcome = hybrid_grpo(["eval", "--model", run / "checkpoint-2", *words])
    whole = json.loads(next(line for line in outcome.output.splitlines() if line.startswith('{"model"')))
    assert whole["reward"] == whole["episodes/mean_turns"] == last["eval_episodes/mean_turns"] > 1


@needs_vllm
def test_episodes_replay_with_vllm_on_two_ranks_and_hermes(model, tmp_path):
    run = train(model, tmp_path, **EPISODES, **layout(2, tp=2, vllm_tp=2), agent_template="hermes")
    assert_episodes(run, "user\n<tool_response>\n10\n</tool_response>")


@needs_vllm
def test_episodes_replay_through_the_server_while_the_last_batch_trains(servers, tmp_path):
    server = servers(tp=1)
    shutil.copytree(server.model, tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(REWRITING)
    run = train(tmp_path / "model", tmp_path, **EPISODES, **server.flags, async_generate=True)
    assert_episodes(run, "tool\n10")
    assert read_lines(run / "logging.jsonl")[0]["rollout/preemptions"] == 0


def test_hung_tools_end_their_episodes_and_an_exception_saves_the_run(model, tmp_path):
    flags = EPISODES | {"multi_turn_scheduler": "fickle", "tool_timeout": 4, "save_steps": 9, "use_vllm": False}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2")
    assert outcome.status == 2, outcome.output
    assert outcome.output.count("The scheduler fickle raised an exception on ") == 1
    assert "prompts.jsonl, line" in outcome.output and "KeyError: 'no such tool'" in outcome.output
    assert "took over --tool_timeout 4 seconds" in outcome.output
    assert (tmp_path / "run/checkpoint-1/training_state").is_dir()
    (line,) = read_lines(tmp_path / "run/logging.jsonl")
    assert line["episodes/timeout_ratio"] == 2 / 12
    assert line["rollout/idle_time"] > 0


@needs_vllm
def test_an_environments_run_replays_on_two_ranks(caller, tmp_path):
    words = train_words(caller, tmp_path, **ENVIRONMENT, **layout(2, tp=2, vllm_tp=2) | {"ranks": None})
    outcome = hybrid_grpo(words, NPROC_PER_NODE="2", EVENTS=str(tmp_path / "events"))
    assert outcome.status == 0, outcome.output
    assert sorted((tmp_path / "events").read_text().split()) == ["close"] * 24 + ["open"] * 24
    rows = read_lines(tmp_path / "run/completions.jsonl")
    results = [[each["content"] for each in row["messages"] if each["role"] == "tool"] for row in rows]
    for row, texts in zip(rows, results, strict=True):
        assert row["rollout_infos"]["num_tool_calls"] >= len(texts)
        if row["rollout_infos"]["num_tool_calls"] == len(texts):  # no result was left out for its length
            assert row["rewards"] == {"Adder": max(map(int, filter(str.isdigit, ["0", *texts])))}
    first = read_lines(tmp_path / "run/logging.jsonl")[0]
    assert first["tools/call_frequency"] > 0.3 and 0 < first["tools/failure_frequency"] < 1 and first["grad_norm"] > 0
    assert_replays(tmp_path / "run")


def test_an_environments_run_evaluates_and_resumes_with_a_prefetched_rollout(caller, tmp_path):
    held_out = [tmp_path / "easy.jsonl", tmp_path / "hard.jsonl"]
    for file in held_out:  # the same prompt, so that the two rows get one group id
        file.write_text('{"prompt": "Go"}\n')
    flags = ENVIRONMENT | {"use_vllm": False, "async_generate": True, "resume_from_checkpoint": "auto"}
    flags |= {"val_dataset": held_out, "eval_steps": 1, "eval_pass_reward": "Adder", "stop_words": "</tool_call>"}
    logs = []
    for _ in range(2):
        outcome = hybrid_grpo(train_words(caller, tmp_path, **flags), EVENTS=str(tmp_path / "events"))
        assert outcome.status == 0 and "Traceback" not in outcome.output, outcome.output
        assert_replays(tmp_path / "run")
        logs.append([(row["messages"], row["rewards"]) for row in read_lines(tmp_path / "run/completions.jsonl")])
        shutil.rmtree(tmp_path / "run/checkpoint-2")
    assert logs[0] == logs[1]
    turns = [each["content"] for messages, _ in logs[1] for each in messages if each["role"] == "assistant"]
    assert {turn.partition("</tool_call>")[1:] for turn in turns} == {("", ""), ("</tool_call>", "")}
    # Three rollouts and two evaluations. The resumed run has the second rollout, and repeats only what followed it.
    episodes = (3 * 12 + 2 * 8) + (12 + 8)
    assert sorted((tmp_path / "events").read_text().split()) == ["close"] * episodes + ["open"] * episodes
    evaluations = [line for line in read_lines(tmp_path / "run/logging.jsonl") if "eval_reward" in line]
    assert [line["step"] for line in evaluations if line["eval_pass@1"] > 0] == [1, 2]
    assert all(line["eval_reward"] == line["eval_rewards/Adder/mean"] > 0 for line in evaluations)


def test_a_stop_signal_closes_environments_whose_tools_hang(caller, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Go", "stops": true}\n' * 3)
    flags = ENVIRONMENT | {"dataset": tmp_path / "rows.jsonl", "tool_timeout": 600, "use_vllm": False}
    outcome = hybrid_grpo(train_words(caller, tmp_path, **flags), EVENTS=str(tmp_path / "events"))
    assert outcome.status == 75, outcome.output
    assert sorted((tmp_path / "events").read_text().split()) == ["close"] * 12 + ["open"] * 12


def train_a_script(model, run):
    built = []

    class Sum:
        def __init__(self):
            self.lock = threading.Lock()  # can't be pickled
            built.append(self)

        def reset(self, **row):
            self.total = 0
            return "Add some numbers."

        def add(self, amount: int) -> int:
            """Add.

            Args:
                amount: How much.
            """
            self.total += amount
            return self.total

        def get_reward(self):
            return self.total

    def last_result(completions, environments, **others):
        assert all(each in built for each in environments)
        results = ([turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions)
        return [max(map(int, filter(str.isdigit, ["0", *texts]))) for texts in results]

    flags = {"max_steps": 2, "logging_steps": 1, "max_completion_length": 2000, "max_tool_calling_iterations": 1}
    config = GRPOConfig(run, **flags, bf16=False, per_device_train_batch_size=8, num_generations=4)
    trainer = GRPOTrainer(model, last_result, config, environment_factory=Sum)
    trainer.train()
    return trainer.state.log_history, len(built)


def test_a_script_trains_in_an_environment_that_needs_no_dataset(caller, tmp_path):
    history, built = in_fresh_process(train_a_script, caller, tmp_path)
    assert built == 8  # the second step reuses them
    for line in history[:2]:
        assert line["rewards/Sum/mean"] == line["rewards/last_result/mean"] > 0
        assert 1 < line["episodes/mean_turns"] <= 2
