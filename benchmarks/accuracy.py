"""Checks the reward `accuracy` on datasets with worked solutions, such as MATH-500 and GSM8K.

    python -m benchmarks.accuracy FILE.jsonl...

Each row's own solution and bare answer must score 1. The answer with one number changed must score 0, and so must
the right answer when it is denied, hedged or inside an unfinished thought. Exits with 1 if any score is wrong.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid_grpo.records import Completion, FinishReason, Prompt
from hybrid_grpo.rewards.accuracy import is_right, load_parser


def cases(row: dict[str, Any]) -> Iterator[tuple[str, str, FinishReason, bool]]:
    """Yield each kind of completion for a row, with its text, its finish reason and whether it is right."""
    solution = row.get("solution") or row["answer"]
    answer = row["answer"].rpartition("####")[2].strip()
    yield "own solution", solution, "stop", True
    yield "own answer", rf"\boxed{{{answer}}}", "stop", True
    yield "own answer, announced", f"The answer is ${answer}$.", "stop", True
    yield "denied", rf"The answer is not $\boxed{{{answer}}}$.", "stop", False
    yield "unfinished thought", f"<think>\n{solution}", "length", False
    for number in re.finditer(r"(?<![_^\d])(?<![_^]\{)\d+", answer):  # not a base or a unit's power: 52_8, cm^2
        wrong = f"{answer[: number.start()]}{int(number[0]) + 1}{answer[number.end() :]}"
        yield "a number changed", rf"\boxed{{{wrong}}}", "stop", False
        yield "hedged", rf"It is $\boxed{{{wrong}}}$, or maybe $\boxed{{{answer}}}$.", "stop", False


def check(path: Path) -> bool:
    """Print how many completions of each kind get the right score, and return whether all do."""
    totals, correct = Counter[str](), Counter[str]()
    for index, row in enumerate(map(json.loads, path.read_text(encoding="utf-8").splitlines())):
        for kind, text, reason, expected in cases(row):
            found = is_right(Prompt(str(path), index, (), row, "", ()), Completion((), (), reason, text, 0))
            totals[kind] += 1
            correct[kind] += found == expected
            if found != expected:
                print(f"{path}, row {index}, {kind}: {found} for {text[-120:]!r}", file=sys.stderr)
    for kind, total in totals.items():
        print(f"{path}  {kind}: {correct[kind]:,} of {total:,} scored correctly")
    return correct == totals


if __name__ == "__main__":
    load_parser()
    results = [check(Path(name)) for name in sys.argv[1:]]
    sys.exit(0 if all(results) else 1)
