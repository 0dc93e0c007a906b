"""Schedulers for whole runs, and a reward that checks what it is told of an episode."""

import asyncio
import threading

from swift.rollout import MultiTurnScheduler, multi_turns


class Echo(MultiTurnScheduler):
    """Answers as a tool or as the user, and ends after a number of turns that depends on what the model wrote."""

    async def on_trajectory_start(self, requests):
        for request in requests[1::2]:
            request.messages[-1]["content"] += "?" * (len(request.messages[-1]["content"]) % 2)

    def check_finished(self, request, choice, turn):
        return sum(choice.token_ids) % 4 == 0

    def step(self, request, choice, turn):
        role = "tool" if choice.token_ids[0] % 2 else "user"
        request.messages.append({"role": role, "content": str(len(choice.token_ids))})
        return {"infer_request": request, "rollout_infos": {"uuid": request.uuid}}


class Fickle(Echo):
    """Hangs in the first two groups, each time in another way, and raises in the sixth."""

    def check_finished(self, request, choice, turn):
        return False

    async def on_turn_end(self, request, choice, turn):
        if request.uuid == "0-0":
            await asyncio.to_thread(threading.Event().wait)

    def step(self, request, choice, turn):
        if request.uuid == "1-0":
            threading.Event().wait()
        if request.uuid == "5-1":
            raise KeyError("no such tool")
        return super().step(request, choice, turn)


multi_turns.update(echo=Echo, fickle=Fickle)


def episode_checksum(completions, messages, response_token_ids, rollout_infos, request_id):
    for text, turns, ids, infos, name in zip(
        completions, messages, response_token_ids, rollout_infos, request_id, strict=True
    ):
        assert turns[-1] == {"role": "assistant", "content": text}
        assert len(ids) == infos["num_turns"] == sum(turn["role"] == "assistant" for turn in turns)
        assert infos.get("uuid", name) == name
    return [sum(map(sum, ids)) % 11 / 11 for ids in response_token_ids]


def turns(rollout_infos):
    return [infos["num_turns"] for infos in rollout_infos]
