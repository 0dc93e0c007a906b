"""Whatever is opened for an episode is closed once, however the episode ends."""

import asyncio
import threading
import time
from collections import Counter

import pytest

from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins.environments import Environments
from hybrid_grpo.plugins.swift import MultiTurnScheduler
from tests.multi_turn.scripted import END, Reciter, call, play, play_with_tools

SIZE = 4


class Interrupting(Reciter):
    """Raises what Ctrl-C raises, in the second turn."""

    def step(self):
        if len(self.asked) == SIZE:
            raise KeyboardInterrupt
        return super().step()


class Game:
    def __init__(self, events, release):
        self._events, self._release, self._is_open = events, release, True
        events.append("open")

    def reset(self, fails=False, **row):
        self._events.append("reset")
        if fails and self._events.count("reset") == SIZE:
            raise OSError("no server")

    def act(self, how: str):
        """Act.

        Args:
            how: How.
        """
        if how == "blocks":
            self._release.wait()  # can't be interrupted
        while how == "spins":
            time.sleep(0.01)
        return asyncio.Event().wait() if how == "awaits" else "x" * 999 * (how == "talks")

    def get_reward(self):
        return self._is_open

    async def close(self):
        self._is_open = False
        self._events.append("close")


def scheduler_around(make_game):
    class Scheduler(MultiTurnScheduler):
        games = {}  # noqa: RUF012

        def on_trajectory_start(self, requests):
            for request in requests:
                self.games[request.uuid] = make_game()
                self.games[request.uuid].reset(**request.data_dict)

        def check_finished(self, request, choice, turn):
            return turn == 2 or choice.finish_reason == "length"

        async def step(self, request, choice, turn):
            how = choice.message.content.split('"')[-2]
            result = await asyncio.to_thread(self.games[request.uuid].act, how)
            request.messages.append({"role": "user", "content": await result if how == "awaits" else result})
            return {"infer_request": request}

        async def on_trajectory_end(self, request):
            await self.games.pop(request.uuid).close()

    return Scheduler


@pytest.fixture(params=["environment", "scheduler"])
def run(request):
    """Plays a group, and afterwards compares the opens and the closes."""
    events, release = [], threading.Event()

    class Counted(Game):
        def __init__(self):
            super().__init__(events, release)

    def run(sampler, **flags):
        try:
            if request.param == "scheduler":
                return play(scheduler_around(Counted), sampler, SIZE, length=300, **flags).completions
            group = play_with_tools(Environments.of(None, Counted), sampler, SIZE, length=300, **flags)
            assert [each.trajectory.tool_use.reward for each in group.completions] == [True] * SIZE  # before close
            return group.completions
        finally:
            counts.update(events)  # as soon as the call has ended

    counts = Counter()
    yield run
    release.set()
    assert counts["open"] == counts["close"] == SIZE


def acting(how, sampler=Reciter):
    return sampler(call("act", how=how) + END, f"Done.{END}")


def test_finished(run):
    assert {(each.text, each.finish_reason) for each in run(acting("well"))} == {("Done.", "stop")}


@pytest.mark.parametrize("sampler", [lambda: Reciter("a" * 999), lambda: acting("talks")], ids=["turn", "reply"])
def test_out_of_length(run, sampler):
    assert {each.finish_reason for each in run(sampler())} == {"length"}


@pytest.mark.parametrize("how", ["blocks", "spins", "awaits"])
def test_timed_out(run, how):
    assert all(each.trajectory.infos["timed_out"] for each in run(acting(how), tool_timeout=1))


def test_an_error(run):
    with pytest.raises(UserError, match="no server"):
        run(acting("well"), columns={"fails": True})


def test_an_interrupt(run):
    with pytest.raises(KeyboardInterrupt):
        run(acting("well", Interrupting))


def test_a_close_that_raises_gets_a_notice_and_the_episode_is_kept(capsys):
    class Stuck:
        def reset(self): ...

        def close(self):
            raise OSError("busy")

    assert play_with_tools(Environments.of(None, Stuck), Reciter(f"a{END}")).completions[0].text == "a"
    assert "failed to close an episode of data.jsonl, line 1" in (said := capsys.readouterr().err) and "busy" in said
