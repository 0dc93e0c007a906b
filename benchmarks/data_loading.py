"""Time and memory to load a dataset, as its rows grow.

    python benchmarks/data_loading.py [--rows 10000 100000] [--format jsonl|json|csv|parquet] [--tokenizer NAME]

Each size is read, rendered, tokenized and fingerprinted in a process of its own, as a node's first rank does.
Exits with 1 if a row of the largest costs over 1.5 times the CPU time or the memory of a row of the smallest.
"""

import argparse
import csv
import json
import multiprocessing
import pickle
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
from pyarrow.parquet import ParquetWriter
from transformers import AutoTokenizer

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import PromptMaker, digests, load_splits
from hybrid_grpo.data.load import DatasetReader

GROWTH = 1.5
MIB = 2**20


def row(number: int) -> dict[str, str]:
    boxes, pens = number % 997 + 2, number % 89 + 3
    question = f"Shop {number} has {boxes} boxes with {pens} pens in each. How many pens does it have in all?"
    return {"question": question, "answer": str(boxes * pens)}


def write(path: Path, count: int) -> None:
    rows = map(row, range(count))
    if path.suffix == ".parquet":
        with ParquetWriter(path, pa.Table.from_pylist([row(0)]).schema) as parquet:
            for batch in batched(rows, 10_000):
                parquet.write_table(pa.Table.from_pylist(list(batch)))
        return
    with path.open("w") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, list(row(0)))
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".json":
            file.writelines([*(("," if at else "[") + json.dumps(each) for at, each in enumerate(rows)), "]"])
        else:
            file.writelines(json.dumps(each) + "\n" for each in rows)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(path: Path, name: str) -> dict[str, float]:
    data = DataSettings(dataset=(str(path),))
    maker = PromptMaker(data, AutoTokenizer.from_pretrained(name), 1024)
    maker.template.encode([maker.template.render([{"role": "user", "content": "Compile the template."}], "")])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.process_time()
    prompts = load_splits(maker, DatasetReader(data), EvaluationSettings()).train
    digests((prompt.dataset, prompt.row, prompt.columns) for prompt in prompts)
    return {
        "cpu_s": time.process_time() - start,
        "peak_mib": (resident("VmHWM") - before) / MIB,
        "per_rank_mib": len(pickle.dumps(prompts)) / MIB,
        "shared_mib": sum(len(pickle.dumps(prompt)) for prompt in prompts) / MIB,
        "tokens_per_row": float(prompts.lengths.mean()),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--format", choices=["jsonl", "json", "csv", "parquet"], default="jsonl")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags, costs = parser.parse_args(), []
    for count in sorted(flags.rows):
        fork = multiprocessing.get_context("fork")
        with TemporaryDirectory() as scratch, ProcessPoolExecutor(1, fork) as pool:
            write(path := Path(scratch) / f"rows.{flags.format}", count)
            found = {"file_mib": path.stat().st_size / MIB} | pool.submit(measure, path, flags.tokenizer).result()
        print(json.dumps({"rows": count} | {name: round(value, 1) for name, value in found.items()}), flush=True)
        costs.append((found["cpu_s"] / count, found["peak_mib"] / count))
    return int(any(last > GROWTH * first for first, last in zip(costs[0], costs[-1], strict=True)))


if __name__ == "__main__":
    sys.exit(main())
