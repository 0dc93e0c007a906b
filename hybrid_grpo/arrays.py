"""Per-token values: `Array` stores them compactly, and `Remote` stands for those that another rank holds.

Reward workers import this module, so it does without numpy.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Any, Literal, NoReturn, Self

type TypeCode = Literal["i", "f", "d", "B"]  # int32, float32, float64 and one byte


class Array(array[Any]):
    """Numbers at 1 to 8 bytes each, where a tuple takes about 40. `np.asarray` reads them without a copy.

    It compares, adds and slices as the tuple of its values does. Never change one that a record holds.
    """

    __slots__ = ()

    @classmethod
    def of(cls, typecode: TypeCode, *parts: Sequence[Any]) -> Self:
        """Return the concatenation of the parts."""
        joined = cls(typecode)
        for part in parts:
            if isinstance(part, array) and part.typecode == typecode:
                joined.extend(part)
            else:
                joined.frombytes(Struct(f"{len(part)}{typecode}").pack(*part))  # much faster than `extend`
        return joined

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other if isinstance(other, tuple) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return tuple(found) if isinstance(index, slice) else found

    def __add__(self, other: Sequence[Any]) -> tuple[Any, ...]:  # type: ignore[override]
        return (*self, *other)

    def __radd__(self, other: Sequence[Any]) -> tuple[Any, ...]:
        return (*other, *self)


@dataclass(frozen=True, slots=True)
class Remote(Sequence[Any]):
    """The length of an array that another rank holds and, for a sample's log-probabilities, their sum."""

    length: int
    total: float | None = None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> NoReturn:
        raise LookupError("Another rank holds these values. Get them with `fetch_tokens` first.")
