"""Times the loss kernels against their bare GEMMs and against their rivals, with memory and error.

Each part runs in a process of its own, so that a crash or a hang costs only that part's figures.
"""

import argparse
import json
import multiprocessing
import pickle
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from loss_kernels_methods import MODES, RIVALS, Method, Outputs, Problem, Shape, exact, gemms, make_problem, ours
from loss_kernels_tuning import Trial, chunk_trials, tile_trials

SHAPES = {
    "H896": (16_384, 896, 152_064),
    "H3584": (16_384, 3584, 152_064),
    "H8192/TP4": (16_384, 8192, 38_016),
    "H8192/TP8": (16_384, 8192, 19_008),
}
TINY_SHAPES = {"tiny": (16, 64, 300)}
# The most time that each of MODES should take, over that of its bare GEMMs.
TARGETS = {
    "H896": (1.40, 1.50, 1.40),
    "H3584": (1.15, 1.18, 1.20),
    "H8192/TP4": (1.10, 1.10, 1.15),
    "H8192/TP8": (1.10, 1.10, 1.15),
}
UNTUNED = ("H3584", "H8192/TP8")  # Each shape compiles each tiling anew, and the other two are the extremes.
ESSENTIAL = ("gemms", "ours")  # The run fails with one of these, and with no other part.
CHECKED_ROWS = 2048  # of each gradient, evenly spaced
TIMING_SECONDS = 0.25  # long enough for the card's clock to settle under load

type Row = dict[str, Any]
type Shapes = dict[str, Shape]


def measure(run: Callable[[], object], device: torch.device) -> Row:
    """The median time of calls that follow one another as in training, and one call's memory beyond its results."""
    if device.type == "cpu":
        start = time.perf_counter()
        run()
        return {"ms": 1000 * (time.perf_counter() - start)}
    run()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    results = run()
    torch.cuda.synchronize()
    repeats = min(max(int(TIMING_SECONDS / (time.perf_counter() - start)), 3), 100)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return {
        "ms": statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])),
        "scratch_mib": scratch / 2**20,
    }


def sampled(outputs: Outputs) -> Outputs:
    return {
        name: (output[:: max(len(output) // CHECKED_ROWS, 1)] if output.ndim == 2 else output).double().cpu()
        for name, output in outputs.items()
    }


def errors(outputs: Outputs, expected: Outputs) -> dict[str, float]:
    """Gradients by relative norm, the rest by the largest difference."""
    found = {}
    for name, output in sampled(outputs).items():
        difference = output - expected[name]
        error = difference.norm() / expected[name].norm() if name.endswith("grad") else difference.abs().max()
        found[name] = error.item()
    return found


def attempt(labels: Row, figures: Callable[[], Row]) -> Row:
    try:
        return labels | figures()
    except Exception as error:
        return labels | _failure(error)


def _failure(error: Exception) -> Row:
    cause = str(error) or traceback.extract_tb(error.__traceback__)[-1].line  # A bare `assert` has no message.
    return {"failure": f"{type(error).__name__}: {cause}"[:1000]}


def exact_rows(shapes: Shapes, device: torch.device) -> Iterator[Row]:
    for name, shape in shapes.items():
        yield {"shape": name, "outputs": sampled(exact(make_problem(shape, device)))}


def method_rows(method: Method, expected: dict[str, Outputs], shapes: Shapes, device: torch.device) -> Iterator[Row]:
    def figures(name: str, problem: Problem, mode: str) -> Row:
        problem.weight_grad.zero_()
        found = errors(method.run(problem, mode), expected[name])
        return measure(partial(method.run, problem, mode), device) | {"errors": found}

    if method.needs_gpu and device.type == "cpu":
        raise RuntimeError("it runs only on a GPU")
    wheel = {"wheel": f"{method.wheel} {version(method.wheel)}"} if method.wheel else {}
    for name, shape in shapes.items():
        problem = make_problem(shape, device)
        for mode in method.modes:
            yield attempt({"shape": name, "mode": mode} | wheel, partial(figures, name, problem, mode))


def trial_rows(trials: Callable[[Problem], Iterator[Trial]], shapes: Shapes, device: torch.device) -> Iterator[Row]:
    for name, shape in shapes.items():
        for labels, run in trials(make_problem(shape, device)):
            yield attempt({"shape": name} | labels, partial(measure, run, device))


def isolated(rows: Callable[[], Iterator[Row]], patience: float) -> Iterator[Row]:
    """The rows, made in a forked process. This one never starts CUDA, which would not survive the fork."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(rows, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(patience):
            yield pickle.loads(receiver.recv_bytes())
        yield {"failure": f"no figure for {patience:g} seconds"}
    except EOFError:
        process.join()
        if process.exitcode:
            yield {"failure": f"its process ended with status {process.exitcode}"}
    finally:
        process.kill()
        process.join()


def _send(rows: Callable[[], Iterator[Row]], sender: Connection) -> None:
    # Plain pickles, since `send` would share tensors through a process that is about to end.
    try:
        for row in rows():
            sender.send_bytes(pickle.dumps(row))
    except Exception as error:
        sender.send_bytes(pickle.dumps(_failure(error)))


class Report:
    """Prints each row and rewrites the file at once, so that a run which is cut short keeps its figures."""

    def __init__(self, path: Path | None, device: str) -> None:
        self.rows: list[Row] = []
        self._path = path
        self._header = {"device": device, "torch": torch.__version__, "triton": version("triton")}
        self._floors: dict[tuple[str, str | None], float] = {}

    def add(self, part: str, row: Row) -> None:
        row = {"part": part} | row
        if "ms" in row:
            key = row["shape"], row.get("mode")
            if part == "gemms" or row.get("tiling") == "cuBLAS":
                self._floors[key] = row["ms"]
            if key in self._floors:
                row["over_gemms"] = row["ms"] / self._floors[key]
            if part == "ours" and row["shape"] in TARGETS:
                row["target"] = TARGETS[row["shape"]][MODES.index(row["mode"])]
        self.rows.append(row)
        print(_line(row), flush=True)
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._path.with_name(self._path.name + ".part")
            draft.write_text(json.dumps(self._header | {"results": self.rows}, indent=2) + "\n")
            draft.replace(self._path)


def _line(row: Row) -> str:
    formats = {
        "part": "{:14}",
        "shape": "{:9}",
        "mode": "{:11}",
        "ms": "{:8.2f} ms",
        "over_gemms": "{:5.2f}x",
        "scratch_mib": "{:6.0f} MiB",
        "target": "target {:.2f}x",
        "chunk_tokens": "chunks of {}",
        "tiling": "{}",
        "store": "store={}",
        "failure": "FAILED: {}",
    }
    cells = [form.format(row[name]) for name, form in formats.items() if name in row]
    return "  ".join(cells + [f"{name} {error:.1e}" for name, error in row.get("errors", {}).items()])


def card_rows() -> Iterator[Row]:
    yield {"name": torch.cuda.get_device_name() if torch.cuda.is_available() else None}


def main(argv: list[str] | None = None) -> int:
    optional = ["tiles", "chunks", *RIVALS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU; its times mean nothing")
    parser.add_argument("--parts", nargs="*", choices=optional, default=optional, help="besides the GEMMs and ours")
    parser.add_argument("--patience", type=float, default=90, metavar="SECONDS", help="the wait for any one figure")
    args = parser.parse_args(argv)
    (card,) = [{"name": "cpu"}] if args.tiny else isolated(card_rows, args.patience)
    if not card.get("name"):
        parser.error(f"{card.get('failure', 'no CUDA device was found')}; pass --tiny to try the script on a CPU")
    device, shapes = (torch.device("cpu"), TINY_SHAPES) if args.tiny else (torch.device("cuda"), SHAPES)

    report, expected = Report(args.json, card["name"]), {}
    for row in isolated(partial(exact_rows, shapes, device), args.patience):
        if "failure" in row:
            report.add("float64", row)
            return 1
        expected[row["shape"]] = row["outputs"]
    methods = {"gemms": Method(gemms), "ours": Method(ours)} | RIVALS
    parts = {name: partial(method_rows, method, expected, shapes) for name, method in methods.items()}
    parts["tiles"] = partial(trial_rows, tile_trials, {name: shapes[name] for name in shapes if name not in UNTUNED})
    parts["chunks"] = partial(trial_rows, chunk_trials, shapes)
    for part in (*ESSENTIAL, *args.parts):
        for row in isolated(partial(parts[part], device), args.patience):
            report.add(part, row)
    return int(any("failure" in row and row["part"] in ESSENTIAL for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
