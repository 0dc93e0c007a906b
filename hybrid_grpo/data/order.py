"""The order in which a dataset's rows are trained on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hybrid_grpo.runtime.seeds import derive_seed


@dataclass(frozen=True)
class Order[T]:
    """An endless stream of shuffled epochs. It has no state, so a resume needs only a position."""

    rows: Sequence[T]
    seed: int
    name: str  # streams of one seed differ by their names

    def take(self, position: int, count: int) -> list[T]:
        places = (divmod(each, len(self.rows)) for each in range(position, position + count))
        rows = (_permutation(len(self.rows), self.seed, self.name, epoch).item(index) for epoch, index in places)
        return [self.rows[row] for row in rows]


@lru_cache(maxsize=6)
def _permutation(size: int, seed: int, name: str, epoch: int) -> np.ndarray:
    # Python keeps random() the same between versions, but not shuffle(), and a resume may follow an upgrade.
    generator = random.Random(derive_seed(seed, name, epoch))
    return np.fromiter((generator.random() for _ in range(size)), float, size).argsort(kind="stable")
