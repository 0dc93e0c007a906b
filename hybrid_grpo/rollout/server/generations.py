"""The trainer's requests inside the server, from their submission until their rank collects them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from vllm.inputs import tokens_input

from hybrid_grpo.rollout.sampler import Request, Response
from hybrid_grpo.rollout.vllm_adapters import POLICY_ADAPTER
from hybrid_grpo.rollout.vllm_sampler import response_of, sampling_parameters
from hybrid_grpo.runtime.errors import first_line

# How long a collection waits for a first response. An episode can't submit its next turn meanwhile, so the wait starts
# short. It doubles while nothing finishes, because every poll takes time from a trainer that is in its update.
SHORTEST_HOLD, LONGEST_HOLD = 0.05, 0.8
PROBE_SECONDS = 1.0


class Unavailable(Exception):
    """The server can't sample just now. The message is a cause, in a few words."""


class Generations:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._numbers = count()
        self._holds: dict[int, float] = {}  # by rank, in seconds
        self._running: set[asyncio.Task[None]] = set()
        self._done: defaultdict[int, asyncio.Queue[Response | Exception]] = defaultdict(asyncio.Queue)
        self._probe: asyncio.Task[Any] | None = None
        self._probed_at = 0.0

    def submit(self, rank: int, requests: Sequence[Request], with_adapter: bool) -> None:
        for request in requests:
            task = asyncio.create_task(self._generate(request, with_adapter, self._done[rank]))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def collect(self, rank: int, step_timeout: float) -> list[Response]:
        self._require_moving(step_timeout)
        done, outcomes = self._done[rank], []
        hold = self._holds.pop(rank, SHORTEST_HOLD)
        try:
            outcomes.append(await asyncio.wait_for(done.get(), hold))
        except TimeoutError:
            self._holds[rank] = min(2 * hold, LONGEST_HOLD)
        outcomes += [done.get_nowait() for _ in range(done.qsize())]
        if error := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
            raise Unavailable(f"vLLM failed: {first_line(error)}")
        return [outcome for outcome in outcomes if isinstance(outcome, Response)]

    async def abandon(self) -> None:
        """vLLM aborts a request whose task is cancelled."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._done.clear()

    async def _generate(self, request: Request, with_adapter: bool, done: asyncio.Queue[Response | Exception]) -> None:
        prompt, adapter = tokens_input(list(request.prompt_ids)), POLICY_ADAPTER if with_adapter else None
        try:
            parameters, name = sampling_parameters(request), str(next(self._numbers))
            outputs = self._engine.generate(prompt, parameters, name, lora_request=adapter)
            (output,) = [output async for output in outputs]
            done.put_nowait(replace(response_of(output, output.metrics.num_preemptions), request_id=request.id))
        except Exception as error:
            done.put_nowait(error)

    def _require_moving(self, step_timeout: float) -> None:
        """A completion may take any time, but the engine answers a question between any two of its steps."""
        waited = time.monotonic() - self._probed_at
        if self._probe is not None and not self._probe.done():
            if waited > step_timeout:
                raise Unavailable(f"vLLM has hung for longer than --vllm_server_step_timeout {step_timeout:g}")
        elif waited > PROBE_SECONDS:
            self._probe, self._probed_at = asyncio.create_task(self._engine.get_weight_version()), time.monotonic()
