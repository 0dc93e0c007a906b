"""A two-turn game in plain text, which SmolLM2-135M-Instruct learns on a CPU. docs/multi-turn.md has the command.

The prompt says which box holds the prize. The model opens a box, is told what is in it, and names the prize.
`python examples/boxes.py boxes.jsonl` writes the dataset.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

COLOURS = ("red", "blue", "green")
THINGS = ("apple", "bell", "coin", "drum", "egg", "flute", "hat", "kite", "lamp", "mirror", "shoe", "watch")


def right_prize(completions: list[str], boxes: list[dict[str, str]], colour: list[str]) -> list[float]:
    """Reward a last message that names the prize and no other thing. A guess is right once in 12 times."""
    named = [{word for word in re.findall(r"\w+", text.lower()) if word in THINGS} for text in completions]
    return [float(things == {held[name]}) for things, held, name in zip(named, boxes, colour, strict=True)]


def make_row(generator: random.Random) -> dict[str, Any]:
    colour = generator.choice(COLOURS)
    return {
        "prompt": f"The prize is in the {colour} box. Which box do you open?",
        "colour": colour,
        "boxes": dict(zip(COLOURS, generator.sample(THINGS, len(COLOURS)), strict=True)),
    }


if __name__ == "__main__":
    generator = random.Random(0)
    Path(sys.argv[1]).write_text("".join(json.dumps(make_row(generator)) + "\n" for _ in range(200)))
else:
    from swift.rollout import MultiTurnScheduler, multi_turns

    class Boxes(MultiTurnScheduler):
        def check_finished(self, request: Any, choice: Any, turn: int) -> bool:
            return turn == 2

        def step(self, request: Any, choice: Any, turn: int) -> dict[str, Any]:
            named = re.search("|".join(COLOURS), choice.message.content.lower())
            seen = f"It holds the {request.data_dict['boxes'][named[0]]}." if named else "No box opens."
            request.messages.append({"role": "user", "content": f"{seen} What is the prize?"})
            return {"infer_request": request}

    multi_turns["boxes"] = Boxes
