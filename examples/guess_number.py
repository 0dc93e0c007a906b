"""A stateful game for --environment: the model finds a secret number by calling the tool `guess`.

`python examples/guess_number.py numbers.jsonl` writes the dataset. docs/multi-turn.md explains the rest.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

TRIES = 5  # enough for a binary search up to 31


class GuessNumber:
    def reset(self, secret: int, highest: int, **other_columns: Any) -> str:
        self.secret, self.tries_left, self.has_won = secret, TRIES, False
        return f" It is between 1 and {highest}, and you have {TRIES} tries."

    def guess(self, number: int) -> str:
        """Guess the secret number.

        Args:
            number: Your guess.
        """
        if self.has_won or not self.tries_left:
            raise ValueError("The game is over.")
        self.tries_left -= 1
        if number == self.secret:
            self.has_won = True
            return "Correct."
        return f"The secret is {'higher' if self.secret > number else 'lower'}. Tries left: {self.tries_left}."

    def get_reward(self) -> float:
        return float(self.has_won)


if __name__ == "__main__":
    generator = random.Random(0)
    limits = [generator.randint(8, 31) for _ in range(500)]
    rows = [{"prompt": "Find my secret number.", "secret": generator.randint(1, top), "highest": top} for top in limits]
    Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows))
