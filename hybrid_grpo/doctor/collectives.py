"""Runs each collective that training uses over all ranks, checks what arrives, and times it."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid_grpo.distributed.world import World
from hybrid_grpo.doctor.checks import CheckContext, CheckResult

MESSAGE_BYTES = {"cuda": 2**27, "cpu": 2**22}
REPEATS = 3

type Message = Callable[[int], Tensor]  # what a rank sends: a row for each rank
type Call = tuple[Callable[[], object], Tensor, Tensor]  # the collective, its output tensor, and the expected output


def check_collectives(context: CheckContext) -> Iterator[CheckResult]:
    """Yield each collective's bus bandwidth, or a failure if it delivers wrong values."""
    world = context.world
    if world.size == 1:
        yield CheckResult("there is only one rank", "skipped")
        return
    columns = MESSAGE_BYTES[world.device.type] // 4 // world.size
    # Small integers, whose sums are exact in any order.
    pattern = (torch.arange(world.size * columns, device=world.device) % 251).float().view(world.size, columns)
    for name, (prepare, bus_factor) in COLLECTIVES.items():
        call, result, expected = prepare(lambda rank: pattern + rank, world)
        call()  # also opens the connections
        is_right = torch.equal(result, expected)
        seconds = max(world.gather(_time_call(call, world)))
        if not is_right:
            yield CheckResult(f"{name} delivered wrong values", "FAILED")
        else:
            speed = pattern.nbytes * bus_factor(world.size) / seconds / 1e9
            yield CheckResult(f"{name}: {speed:.3g} GB/s with {pattern.nbytes / 2**20:.0f} MiB")


def _time_call(call: Callable[[], object], world: World) -> float:
    """Return the mean seconds of a call."""
    wait = torch.cuda.synchronize if world.device.type == "cuda" else lambda: None
    wait()
    world.barrier()
    start = time.perf_counter()
    for _ in range(REPEATS):
        call()
    wait()
    return (time.perf_counter() - start) / REPEATS


def _expected_sum(message: Message, world: World) -> Tensor:
    return message(0) * world.size + sum(range(world.size))


def _expected_rows(message: Message, world: World, row: Callable[[int], int]) -> Tensor:
    base = message(0)
    return torch.stack([base[row(rank)] + rank for rank in range(world.size)])


def _all_reduce(message: Message, world: World) -> Call:
    values = message(world.rank)
    return lambda: dist.all_reduce(values), values, _expected_sum(message, world)


def _reduce_scatter(message: Message, world: World) -> Call:
    values, expected = message(world.rank).view(-1), _expected_sum(message, world)[world.rank]
    result = torch.zeros_like(expected)
    return lambda: dist.reduce_scatter_tensor(result, values), result, expected


def _all_gather(message: Message, world: World) -> Call:
    values, expected = message(world.rank)[world.rank], _expected_rows(message, world, lambda rank: rank)
    result = torch.zeros_like(expected)
    return lambda: dist.all_gather_into_tensor(result.view(-1), values), result, expected


def _all_to_all(message: Message, world: World) -> Call:
    values, expected = message(world.rank), _expected_rows(message, world, lambda rank: world.rank)
    result = torch.zeros_like(expected)
    return lambda: dist.all_to_all_single(result, values), result, expected


def _broadcast(message: Message, world: World) -> Call:
    values = message(world.rank)
    return lambda: dist.broadcast(values, 0), values, message(0)


def _ring(message: Message, world: World) -> Call:
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    values, result = message(world.rank), torch.zeros_like(message(0))
    steps = [dist.P2POp(dist.isend, values, after), dist.P2POp(dist.irecv, result, before)]
    return lambda: [work.wait() for work in dist.batch_isend_irecv(steps)], result, message(before)


# Each collective, and the factor by which nccl-tests converts its speed to bus bandwidth, given the number of ranks.
COLLECTIVES: dict[str, tuple[Callable[[Message, World], Call], Callable[[int], float]]] = {
    "all-reduce": (_all_reduce, lambda ranks: 2 * (ranks - 1) / ranks),
    "reduce-scatter": (_reduce_scatter, lambda ranks: (ranks - 1) / ranks),
    "all-gather": (_all_gather, lambda ranks: (ranks - 1) / ranks),
    "all-to-all": (_all_to_all, lambda ranks: (ranks - 1) / ranks),
    "broadcast": (_broadcast, lambda ranks: 1),
    "send and receive": (_ring, lambda ranks: 1),
}
