"""ms-swift's scheduler interface, and the tokens that come of it."""

import asyncio
import json
import subprocess
import sys
import threading
import time

import pytest

from hybrid_grpo.checkpoint.format import decode_batch, encode_batch
from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins.swift import MultiTurnScheduler, RolloutOutput
from hybrid_grpo.records import Batch, Sample, Score
from hybrid_grpo.rollout.stats import RolloutStats
from tests.multi_turn.scripted import END, NEXT, STOP_WORD, TOKENIZER, Reciter, play, spelt

AGAIN = f"\n<|im_start|>user\nAgain{END}\n{NEXT}"


def ask_again(request, choice=None):
    request.messages.append({"role": "user", "content": "Again"})


def stepping(function, **methods):
    """A scheduler whose step calls function(request, choice), and adds what that returns to its result."""

    def step(self, request, choice, turn):
        return {"infer_request": request} | (function(request, choice) or {})

    return type("Scheduler", (MultiTurnScheduler,), {"step": step} | methods)


def one(scheduler, *lines, **flags):
    return play(scheduler, Reciter(*lines), **{"max_turns": 2} | flags).completions[0]


def test_sampled_tokens_stay_though_the_template_drops_them_and_each_turn_has_a_seed():
    sampler = Reciter(f"hm</think> one {END}", "two<|endoftext|>", f"three{END}")
    group = play(stepping(ask_again), sampler, size=2, max_turns=3)
    completion = group.completions[0]
    assert spelt(completion) == f"[hm</think> one {END}]{AGAIN}[two<|endoftext|>]{END}{AGAIN}[three{END}]"
    tokens = zip(completion.ids, completion.loss_mask, strict=True)
    assert list(completion.logprobs) == [-token / 100 - 1 if kept else 0 for token, kept in tokens]
    assert (completion.text, completion.length, completion.finish_reason) == ("three", 26, "stop")
    trajectory = completion.trajectory
    assert [each["content"] for each in trajectory.messages] == [
        "Hi",
        "hm</think> one ",
        "Again",
        "two",
        "Again",
        "three",
    ]
    assert [TOKENIZER.decode(completion.ids[start:end]) for start, end in trajectory.spans] == list(sampler.lines)
    assert trajectory.infos == {"num_turns": 3}
    assert len({request.seed for request in sampler.asked}) == 6
    assert sampler.submissions[0] == [0, 1]  # together, to share the prompt's pass


def test_a_stop_word_stays_in_its_turn():
    completion = one(stepping(ask_again), f"a{STOP_WORD}")
    assert (spelt(completion), completion.text) == (f"[a{STOP_WORD}]{END}{AGAIN}[a{STOP_WORD}]", f"a{STOP_WORD}")
    assert spelt(one(stepping(lambda *_: None), f"a{STOP_WORD}")) == f"[a{STOP_WORD}a{STOP_WORD}]"


def set_last(content):
    return lambda request, choice: request.messages[-1].update(content=content)


def cut_and_hint(request, choice):
    request.messages[-1]["content"] = "a, hm"
    hint = TOKENIZER.encode(", hm")
    return {"response_token_ids": choice.token_ids[:1] + hint, "response_loss_mask": [1] + [0] * len(hint)}


def mask_the_start(request, choice):
    ask_again(request)
    return {"response_token_ids": choice.token_ids, "response_loss_mask": [0, 0, 0, 1, 1]}


def prefill(request, choice):
    ask_again(request)
    request.messages.append({"role": "assistant", "content": "So "})


@pytest.mark.parametrize(
    ("step", "tokens", "text"),
    [
        (lambda request, choice: None, f"[aébaéb{END}]", "aébaéb"),
        (set_last("aéb = 4"), f"[aéb] = 4[aéb{END}]", "aéb = 4aéb"),
        (set_last("aè"), f"[a]è[aéb{END}]", "aèaéb"),  # é and è share their first byte
        (cut_and_hint, f"[a], hm[aéb{END}]", "a, hmaéb"),
        (mask_the_start, f"aé[b{END}]{AGAIN}[aéb{END}]", "aéb"),
        (prefill, f"[aéb{END}]{AGAIN}So [aéb{END}]", "So aéb"),
    ],
    ids=["left open", "added to", "rewritten", "given tokens", "given a mask", "begun for the model"],
)
def test_a_step_may_shape_the_models_message(step, tokens, text):
    completion = one(stepping(step), f"aéb{END}")
    assert (spelt(completion), completion.text) == (tokens, text)


def test_an_edit_that_the_model_will_not_see_gets_a_notice(capsys):
    def step(request, choice):
        request.messages[-1]["content"] = "tidy"
        ask_again(request)

    completion = one(stepping(step), f"a{END}")
    assert spelt(completion) == f"[a{END}]{AGAIN}[a{END}]"
    assert completion.trajectory.messages[1]["content"] == "tidy"
    assert "the model keeps what it sampled" in capsys.readouterr().err


def test_a_step_gives_the_log_probabilities_of_tokens_of_its_own():
    result = {"response_token_ids": [1, 2], "response_loss_mask": [0, 1], "rollout_logprobs": [-0.5]}
    assert one(stepping(lambda *_: result), f"a{END}").logprobs[:2] == (0, -0.5)


@pytest.mark.parametrize(("room", "tokens"), [(0, f"[abc{END}]"), (2, f"[abc{END}]{AGAIN}[ab]")])
def test_an_episode_ends_at_its_length_and_never_on_tool_text(room, tokens):
    length = 4 + len(TOKENIZER.encode(AGAIN)) + room
    completion = one(stepping(ask_again, check_finished=lambda *_: False), f"abc{END}", length=length, max_turns=None)
    assert (spelt(completion), completion.finish_reason) == (tokens, "length")
    assert completion.trajectory.messages[-1]["role"] == "assistant"


def test_with_the_scope_total_an_evaluations_limit_replaces_the_runs():
    completion = one(stepping(ask_again), "a" * 999, length=10, completion_length_limit_scope="total")
    assert completion.length == 200  # that of the sampling options


def test_the_hooks_run_in_order_and_their_infos_are_merged():
    calls = []

    class Scheduler(MultiTurnScheduler):
        async def on_trajectory_start(self, requests):
            calls.append([(request.uuid, request.data_dict) for request in requests])

        async def on_turn_end(self, request, choice, turn):
            calls.append(("end", turn, request.messages[-1]["content"], len(choice.logprobs["content"])))
            return {"rollout_infos": {"turn": turn}} | ({"done": False} if turn > 1 else {})

        def check_finished(self, request, choice, turn):
            calls.append(("check", turn))

        async def step(self, request, choice, turn):
            calls.append(("step", turn))
            ask_again(request)
            return {"infer_request": request, "rollout_infos": {f"step {turn}": {turn}}}

    completion = one(Scheduler, f"a{END}", max_turns=3, columns={"solution": 4, "messages": []})
    ends = [("end", turn, "a", 2) for turn in (1, 2, 3)]
    assert calls == [[("7-0", {"solution": 4})], ends[0], ("check", 1), ("step", 1), ends[1], ("step", 2), ends[2]]
    assert completion.trajectory.infos == {"turn": 3, "step 1": "{1}", "step 2": "{2}", "num_turns": 3}


def test_prompts_that_start_differently_share_what_they_can():
    async def start(self, requests):
        for request, name in zip(requests, ("Al", "Bo"), strict=True):
            request.messages[-1]["content"] += f" {name}"

    group = play(stepping(ask_again, on_trajectory_start=start), Reciter(f"a{END}"), size=2, max_turns=1)
    assert group.prompt.text == "<|im_start|>user\nHi "
    assert [spelt(each) for each in group.completions] == [f"{name}{END}\n{NEXT}[a{END}]" for name in ("Al", "Bo")]


def test_a_scheduler_may_have_a_loop_of_its_own():
    class Scheduler(MultiTurnScheduler):
        async def run(self, request, config, **others):
            ids = []
            for turn in range(2):
                if turn:
                    ask_again(request)
                response = await self.infer_engine.infer_async(request, config)
                request.messages.append({"role": "assistant", "content": response.choices[0].message.content})
                ids.append(response.choices[0].token_ids)
            return RolloutOutput(response, request.messages, ids, [[0, 0], [1, 1]], {"own": True})

    completion = one(Scheduler, f"a{END}", max_turns=None)
    assert spelt(completion) == f"a{END}{AGAIN}[a{END}]"
    assert completion.trajectory.infos == {"own": True, "num_turns": 2}


def test_the_tools_of_different_episodes_run_at_once():
    barrier = threading.Barrier(8)

    def step(request, choice):
        barrier.wait(30)
        ask_again(request)

    group = play(stepping(step), Reciter(f"a{END}"), size=8, max_turns=2)
    assert [each.trajectory.infos for each in group.completions] == [{"num_turns": 2}] * 8


def test_a_tool_that_spins_is_stopped_and_its_episode_kept():
    stopped, stats = threading.Event(), RolloutStats()

    def step(request, choice):
        ask_again(request)
        try:
            while request.uuid == "7-0":
                time.sleep(0.01)
        finally:
            if request.uuid == "7-0":
                stopped.set()

    late, timely = play(stepping(step), Reciter(f"a{END}"), 2, max_turns=2, tool_timeout=1, stats=stats).completions
    assert (spelt(late), late.trajectory.infos) == (f"[a{END}]", {"num_turns": 1, "timed_out": True})
    assert [message["role"] for message in late.trajectory.messages] == ["user", "assistant"]
    assert timely.trajectory.infos == {"num_turns": 2}
    assert stopped.wait(30)
    assert 0 < stats.waited <= stats.seconds


def test_a_hung_tool_does_not_keep_python_from_exiting():
    code = "from hybrid_grpo.rollout.multi_turn.threads import in_new_thread as f; import signal; f(signal.pause)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


def test_an_episode_comes_back_from_a_checkpoint_as_it_was():
    group = play(stepping(ask_again), Reciter(f"a{END}"), max_turns=2)
    batch = Batch((Sample(group.id, group.prompt, group.completions[0], Score({}, None), 0.0),), {})
    assert decode_batch(json.loads(json.dumps(encode_batch(batch)))).samples[0].completion == group.completions[0]


async def never(self, requests):
    await asyncio.Event().wait()


async def lengthen(self, requests):
    requests[0].messages[0]["content"] += "i" * 999


@pytest.mark.parametrize(
    ("scheduler", "phrase"),
    [
        (MultiTurnScheduler, "has no step method"),
        (stepping(lambda *_: 1 / 0), "ZeroDivisionError"),
        (stepping(lambda *_: sys.exit(0)), "SystemExit"),
        (stepping(lambda *_: next(iter(()))), "StopIteration"),
        (stepping(None, step=lambda *_: None), 'Return {"infer_request": request}'),
        (stepping(lambda request, _: request.messages[0].update(content="")), "changed or removed an earlier message"),
        (stepping(lambda request, _: request.messages.append({"role": "tool", "content": 4})), "Write it as"),
        (stepping(lambda *_: {"response_loss_mask": [1]}), "without response_token_ids"),
        (stepping(lambda *_: {"response_token_ids": [1], "response_loss_mask": [1, 1]}), "a 0 or a 1 for each"),
        (stepping(lambda *_: {"response_token_ids": [1], "response_loss_mask": [1]}), "the model didn't sample"),
        (stepping(lambda *_: {"response_token_ids": [10**6]}), "not among the model's"),
        (stepping(ask_again, on_trajectory_start=never), "took over --tool_timeout 1 seconds to start"),
        (stepping(ask_again, on_trajectory_start=lengthen), "Raise --max_completion_length"),
    ],
)
def test_a_mistake_names_the_scheduler_and_the_row_and_leaves_the_sampler_idle(scheduler, phrase):
    sampler = Reciter(f"a{END}")
    with pytest.raises(UserError) as caught:
        play(scheduler, sampler, size=4, max_turns=2, tool_timeout=1 if "timeout" in phrase else 60)
    assert all(part in str(caught.value) for part in (phrase, "scheduler mine", "data.jsonl, line 1"))
    assert not sampler.waiting


def test_a_role_that_the_template_skips_is_an_error(monkeypatch):
    skipping = TOKENIZER.chat_template.replace("in messages", "in messages if turn['role'] != 'tool'")
    monkeypatch.setattr(TOKENIZER, "chat_template", skipping)
    with pytest.raises(UserError, match="the role tool with --agent_template hermes"):
        one(stepping(lambda request, _: request.messages.append({"role": "tool", "content": "e"})), f"a{END}")
