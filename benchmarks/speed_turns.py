"""Runs trainers in turns, a step at a time, so that a change in the machine's load or speed affects all alike."""

import multiprocessing
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

type Call = Callable[[Callable[[], None]], Any]


def in_turns(calls: Sequence[Call]) -> list[Any]:
    """Return the result of each `call(pause)`, made in a new process. One runs at a time, until it calls `pause`.

    The order is fixed, so that every step follows another process's step and none finds the caches warm.
    """
    context, results, processes, connections = multiprocessing.get_context("spawn"), {}, [], []
    with ExitStack() as cleanup:
        for call in calls:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(call, theirs))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            processes.append(process)
            connections.append(ours)
        order = list(range(len(calls)))
        while order := [index for index in order if index not in results]:
            for index in order:
                try:
                    connections[index].send(None)
                    has_ended, result = connections[index].recv()
                except (EOFError, ConnectionError):
                    sys.exit("A run failed. If it has printed no error, the machine may be out of memory.")
                if has_ended:
                    results[index] = result
                    processes[index].join()
    return [results[index] for index in range(len(calls))]


def _serve(call: Call, connection: Connection) -> None:
    def pause() -> None:
        connection.send((False, None))
        connection.recv()

    connection.recv()
    connection.send((True, call(pause)))
