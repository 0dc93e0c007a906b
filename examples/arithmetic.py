"""The demo's task: complete a single-digit sum, and say nothing else.

As a script it writes the dataset to the file that it is given. As a plugin it supplies the reward `exact_equation`.
"""

import json
import sys
from pathlib import Path


def exact_equation(completions: list[str], equation: list[str]) -> list[float]:
    return [float(text.strip() == right) for text, right in zip(completions, equation, strict=True)]


def rows() -> list[dict[str, str]]:
    pairs = [(a, b) for a in range(1, 9) for b in range(1, 10 - a)]
    return [{"prompt": f"{a} + {b} =", "equation": f"{a} + {b} = {a + b}"} for a, b in pairs]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows()), encoding="utf-8")
