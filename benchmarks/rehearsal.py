"""Runs one rank of many-rank training jobs, and compares its peak memory with the plan's.

The trainer is the product's own, with random weights, over torch's fake process group: collectives move nothing, so
the times leave out communication and the losses mean nothing. On a GPU the tensors are real. With --fake they have
shapes and no memory, and the rank's live bytes are counted as a GPU's kernels would allocate them.
"""

import argparse
import json
import multiprocessing
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.rehearsal_cases import CASES, RECIPE_CASES, TINY_LAYERS, Case
from benchmarks.rehearsal_graph import replay_over_shared_weights
from benchmarks.rehearsal_rank import rehearse
from hybrid_grpo.planning.hardware import GIB, MARGIN

TOLERANCE = 0.10


def agrees(planned: float, measured: float) -> bool:
    """Return whether the peak is within the plan's margin. MARGIN of a GPU is at least that share of a peak."""
    return measured * (1 - MARGIN) <= planned <= measured * (1 + TOLERANCE)


def in_turn(calls: list[tuple[Any, ...]], fake: bool) -> Iterator[dict[str, Any]]:
    """Run each call in its own process, so that it frees the GPU. The processes import in parallel, then wait."""
    context = multiprocessing.get_context("fork" if fake else "spawn")
    pools = [ProcessPoolExecutor(1, context) for _ in calls]
    for pool in pools:
        pool.submit(int)  # starts its process, which imports this module
    for pool, call in zip(pools, calls, strict=True):
        with pool:
            try:
                result = pool.submit(*call).result()
            except Exception as error:  # the other cases are still worth their figures
                traceback.print_exc()
                result = {"error": repr(error)}
        yield result


def judged(case: Case, result: dict[str, Any]) -> dict[str, Any]:
    if "error" in result:
        print(f"{case.name:66} {result['error']}")
        return {"case": case.name, "agrees": False} | result
    planned, measured = result["planned_gib"], result["measured_gib"]
    pairs = "  ".join(f"{phase} {measured[phase]:6.2f} / {planned[phase]:6.2f}" for phase in measured)
    print(f"{case.name:66} {pairs}" + (f"  {result['step_seconds']:.2f} s" if result["step_seconds"] else ""))
    return {"case": case.name, "agrees": agrees(planned["training"], measured["training"])} | result


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there, as they come")
    parser.add_argument("--fake", action="store_true", help="fake tensors, on the CPU")
    parser.add_argument("--tiny", action="store_true", help=f"--fake, for one case with {TINY_LAYERS} layers")
    parser.add_argument("--layers", type=int, metavar="N", help="layers a stage, in place of each model's own")
    parser.add_argument("--recipes", action="store_true", help=f"only {', '.join(RECIPE_CASES)}")
    args = parser.parse_args(argv)
    fake = args.fake or args.tiny
    if not fake and not torch.cuda.is_available():
        parser.error("no CUDA device was found; pass --fake or --tiny")
    cases = [replace(case, layers=args.layers) for case in (RECIPE_CASES.values() if args.recipes else CASES)]
    if args.tiny:
        cases = [replace(cases[0], layers=TINY_LAYERS)]
    if not fake:  # fake stages and experts receive nothing, and a GPU would compute on whatever its memory held
        room = torch.cuda.get_device_properties(0).total_memory * (1 - 2 * MARGIN) / GIB
        cases = [case for case in cases if case.pp == case.ep == 1 and max(case.planned_gib().values()) < room]
    device = "fake tensors" if fake else torch.cuda.get_device_name()
    report: dict[str, Any] = {"device": device, "torch": torch.__version__, "cases": []}

    def save() -> None:
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")

    results = in_turn([*((rehearse, case, fake) for case in cases), (replay_over_shared_weights, not fake)], fake)
    print("GiB of tensors, measured / planned:")
    for case in cases:
        report["cases"].append(judged(case, next(results)))
        save()
    graph = report["graph"] = next(results)
    save()
    print(f"Shared weights after an update and an offload: {graph}")
    return 0 if graph.get("passed") and all(result["agrees"] for result in report["cases"]) else 1


if __name__ == "__main__":
    sys.exit(main())
