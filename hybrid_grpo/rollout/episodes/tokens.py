"""A run of an episode's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile


def common_length(*sequences: Sequence[object]) -> int:
    """Of the start that they all share."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # 0 where masked
    mask: tuple[bool, ...] = ()

    @classmethod
    def given(cls, ids: Sequence[int]) -> "Tokens":
        """Those that the model didn't write."""
        return cls(tuple(ids), (0.0,) * len(ids), (False,) * len(ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.ids + other.ids, self.logprobs + other.logprobs, self.mask + other.mask)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.logprobs[part], self.mask[part])
