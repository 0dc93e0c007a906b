"""An environment for whole runs, which writes its opens and closes to the file in $EVENTS."""

import os
import signal
import threading
from pathlib import Path

_first = threading.Lock()


def _record(event):
    with Path(os.environ["EVENTS"]).open("a") as file:
        file.write(f"{event}\n")


class Adder:
    def reset(self, prompt, stops=False, **row):
        self.total, self.stops = 0, stops
        _record("open")
        return "!" * (len(prompt) % 3)

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """
        if self.stops:
            if _first.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()
        self.total += amount
        return self.total

    def get_reward(self):
        return self.total

    def close(self):
        _record("close")
