"""Measures one rank's host time and host memory for a step, from the sampler's responses to completions.jsonl.

    python benchmarks/host_work.py [--ranks 64] [--tp 1] [--completions 8192] [--tokens 16384]

This process is rank 0, which has the most to do: it leads a sampler replica, and writes the log. It runs the product's
code for the records, the advantages, the reference pass and the training pass. Left out are the model, the rewards and
the network. The other ranks' messages are made while the clock is stopped, and are unpickled as real ones are. Tensors
that would be on the GPU go to the meta device, and the log goes to /dev/null.

The seconds are CPU time. The memory is the growth of the peak resident set. The exit status is 1 if the step takes 5 s
or 1 GiB. The log's seconds are shown apart, since a run writes it on a thread.
"""

import argparse
import json
import os
import pickle
import resource
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch

from hybrid_grpo.algorithm.validate import resolve_algorithm
from hybrid_grpo.arrays import Array, Remote
from hybrid_grpo.batches import make_batches, samples_with_advantages
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.holders import distribute_groups, for_holder, outline, tokens_of
from hybrid_grpo.distributed.world import World
from hybrid_grpo.parallel import balance
from hybrid_grpo.parallel.packing import PackedSequence
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.records import Completion, Group, Prompt, Sample, Score, ScoredGroup
from hybrid_grpo.reporting.completions import encode_line, write_completions
from hybrid_grpo.reporting.run_folder import COMPLETIONS, RunFolder

GROUP_SIZE, PROMPT_TOKENS, MICRO_BATCH_TOKENS, VOCABULARY = 8, 1024, 65536, 150_000
LIMIT_SECONDS, LIMIT_GIB = 5.0, 1.0
LOG = "log"

type Peers = Callable[[int], Any]  # a rank -> its message to rank 0


@dataclass
class Meter:
    seconds: dict[str, float] = field(default_factory=dict)
    received: dict[str, int] = field(default_factory=dict)  # bytes
    phase: str = ""

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.phase, self.received[phase], self.seconds[phase] = phase, 0, -time.process_time()
        yield
        self.seconds[phase] += time.process_time()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[self.phase] -= time.process_time() - start


@dataclass(frozen=True)
class RankZero(World):
    """Rank 0 of a job. `script` has the other ranks' messages for each of the coming collectives."""

    meter: Meter
    script: deque[Peers]

    def gather[T](self, value: T) -> list[T]:
        values = [pickle.loads(pickle.dumps(value)), *map(self.receive, range(1, self.size))]
        self.script.popleft()
        return values

    def exchange[T](self, outgoing: Sequence[T]) -> list[T]:
        incoming = super().exchange(outgoing)
        self.script.popleft()
        return incoming

    def receive(self, source: int) -> Any:
        with self.meter.stopped():
            data = pickle.dumps(self.script[0](source))
        self.meter.received[self.meter.phase] += len(data)
        return pickle.loads(data)

    def _start_sending(self, value: object, target: int) -> list[Any]:
        bytearray(pickle.dumps(value))
        return []


class Step:
    """One step of a job whose sampler replicas and trainer replicas both have `tp` ranks."""

    def __init__(self, ranks: int, tp: int, completions: int, tokens: int) -> None:
        self.tp, self.replicas, self.groups, self.tokens = tp, ranks // tp, completions // GROUP_SIZE, tokens
        self.meter = Meter()
        self.world = RankZero(0, ranks, 1, torch.device("meta"), None, self.meter, deque())
        random = np.random.default_rng(0)
        self.ids = tuple(random.integers(VOCABULARY, size=tokens).tolist())
        self.logprobs = tuple((-random.exponential(size=tokens)).astype(np.float32).tolist())
        self.arrays = Array("i", self.ids), Array("d", self.logprobs), Array("f", self.logprobs)
        flags = {"model": "m", "dataset": ["d"], "reward_funcs": ["r"], "max_completion_length": tokens, "beta": 0.04}
        sizes = {"num_generations": GROUP_SIZE, "global_batch_size": completions}
        self.settings = resolve_algorithm(Settings.from_flat(flags | sizes), ranks)

    def run(self, folder: Path) -> None:
        world, timed, policy = self.world, self.meter.timed, self.policy()
        with timed("records"):
            own = [self.scored(group, self.ids, self.logprobs) for group in self.sampled_by(0)]
        world.script.append(lambda rank: [outline(self.held(group)) for group in self.sampled_by(rank)])
        world.script.append(lambda rank: [self.held(each) for each in self.sampled_by(rank) if each % world.size == 0])
        with timed("distribute"):
            groups = distribute_groups(world, own)
            del own
        with timed("advantages"):
            samples = samples_with_advantages(groups, policy, self.settings)
            (batch,) = make_batches(samples, groups, 1, policy, self.settings)
        self.script_passes(batch.samples)
        with patch("hybrid_grpo.parallel.policy.run_micro_batches", self.run_no_model):
            with timed("reference"):
                with_reference = policy.with_ref_logprobs(batch.samples)
            with timed("training"):
                policy.train_step(with_reference, learning_rate=0.0)
        assert not world.script, "a collective that the script expects was not made"
        lines = b"".join(encode_line(1, sample) for sample in batch.samples[:GROUP_SIZE])
        world.script.append(lambda rank: lines)
        (folder / COMPLETIONS).symlink_to(os.devnull)
        with timed(LOG):
            write_completions(world, RunFolder(folder), 1, batch.samples)

    def sampled_by(self, rank: int) -> list[int]:
        return [group for group in range(self.groups) if group * self.replicas // self.groups * self.tp == rank]

    def scored(self, group: int, ids: Sequence[int], logprobs: Sequence[float]) -> ScoredGroup:
        """Return a group as the rewards leave it. No two of its values share memory, and no advantage is 0."""
        prompt_ids = tuple(range(1000 + group, 1000 + group + PROMPT_TOKENS))
        prompt = Prompt("d", group, (), {"tests": f"{group:100000}"}, f"{group:{4 * PROMPT_TOKENS}}", prompt_ids)
        completions = (Completion(ids, logprobs, "stop", f"{n:{4 * self.tokens}}", 0) for n in range(GROUP_SIZE))
        scores = (Score({"r": n % 2}, n % 2, {"gold": str(group)}) for n in range(GROUP_SIZE))
        return ScoredGroup(Group(group, prompt, tuple(completions)), tuple(scores))

    def held(self, group: int) -> ScoredGroup:
        ids, logprobs, _ = self.arrays
        # A plain array, unlike an Array, is copied into each completion.
        return for_holder(self.scored(group, ids.__copy__(), logprobs.__copy__()), group % self.world.size)

    def script_passes(self, samples: Sequence[Sample]) -> None:
        """Add the other ranks' messages in the reference pass and in the training pass."""
        parts = balance._partition_over_replicas(balance._make_items(samples), self.replicas)
        shares = [[item.position for item in part] for part in parts]
        # Rank 0 asks for its samples in the order of its micro-batches.
        shares[0] = list(chain(*balance.partition_by_tokens(samples, 0, self.replicas, MICRO_BATCH_TOKENS)))

        def wanted(rank: int, holder: int) -> list[int]:
            return [index for index in shares[rank // self.tp] if samples[index].completion.holder == holder]

        def replies(rank: int, for_loss: bool) -> list[Sample]:
            groups = {group: self.held(group).group for group in {samples[index].group for index in wanted(0, rank)}}
            return [
                tokens_of(replace(sample, prompt=group.prompt, completion=completion, ref_logprobs=reference), for_loss)
                for index in wanted(0, rank)
                for sample, group in [(samples[index], groups[samples[index].group])]
                for completion in [group.completions[index % GROUP_SIZE]]
                for reference in [Array("f", self.arrays[2])]
            ]

        def computed(rank: int, indices: Sequence[int], value: Callable[[], Any]) -> dict[int, Any]:
            return {} if rank % self.tp else {index: value() for index in indices}

        self.world.script.extend(
            [
                lambda rank: wanted(rank, 0),
                lambda rank: replies(rank, for_loss=False),
                lambda rank: computed(rank, shares[rank // self.tp], lambda: Remote(self.tokens, -1.0)),
                lambda rank: computed(rank, wanted(rank, 0), lambda: Array("f", self.arrays[2])),
                lambda rank: wanted(rank, 0),
                lambda rank: replies(rank, for_loss=True),
                lambda rank: [],  # the metrics
            ]
        )

    def policy(self) -> Policy:
        """Return a policy with rank 0's place in the layout, and with no model."""
        sizes = {"dp": self.replicas, "tp": self.tp, "tp_cp": self.tp, "cp": 1, "pp": 1, "ep": 1}
        groups = {name: SimpleNamespace(rank=lambda: 0, size=lambda size=size: size) for name, size in sizes.items()}
        parallel: Any = SimpleNamespace(world=self.world, groups=SimpleNamespace(**groups), sequence_parallel=True)
        idle: Any = SimpleNamespace(ddp=None, zero_grad=lambda: None, step=lambda rate, loss: 0.0)
        loss = self.settings.loss
        return Policy(parallel, idle, lambda: nullcontext(idle), idle, idle, loss, MICRO_BATCH_TOKENS, self.tokens)

    def run_no_model(self, model: Any, packed: Sequence[PackedSequence], *_: Any, backward: bool, **__: Any) -> Any:
        return [] if backward else (torch.full([sequence.target_count], -1.0) for sequence in packed)


def measure(ranks: int, tp: int, completions: int, tokens: int) -> dict[str, Any]:
    step, resident = Step(ranks, tp, completions, tokens), psutil.Process().memory_info().rss
    with TemporaryDirectory() as folder:
        step.run(Path(folder))
    seconds = step.meter.seconds
    return {
        "seconds": round(sum(seconds.values()) - seconds[LOG], 2),
        "gib": round((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident) / 2**30, 3),
        "seconds_by_phase": {phase: round(value, 2) for phase, value in seconds.items()},
        "received_mib_by_phase": {phase: round(size / 2**20, 2) for phase, size in step.meter.received.items()},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--tp", type=int, default=1, help="ranks in a replica, which all train on the same tokens")
    parser.add_argument("--completions", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=16384, help="in each completion")
    arguments = vars(parser.parse_args())
    result = measure(**arguments)
    print(json.dumps(arguments | result, indent=2))
    return int(result["seconds"] >= LIMIT_SECONDS or result["gib"] >= LIMIT_GIB)


if __name__ == "__main__":
    sys.exit(main())
