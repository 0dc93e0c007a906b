"""Stores prompts in a file that a node's ranks share. Each rank keeps only an index, and reads prompts on demand."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, overload

import numpy as np

from hybrid_grpo.files import UNPICKLABLE, SharedFile

_ITEMS_PER_WRITE = 64
_ENTRY = np.dtype([("offset", "i8"), ("size", "u4"), ("row", "u4"), ("tokens", "u4"), ("top", "u4"), ("names", "u4")])

type Item[T] = tuple[T, int, Sequence[int], Iterable[str]]  # with its row's number, its tokens and its columns


@dataclass(eq=False)
class PromptWriter:
    """Appends pickled prompts to a shared file."""

    file: SharedFile = field(default_factory=SharedFile)
    names: dict[frozenset[str], int] = field(default_factory=dict)  # each set of columns that a row has, numbered
    unpicklable: list[Any] = field(default_factory=list)  # a script's rows that can't be pickled; their size is 0

    def write[T](self, items: Iterable[Item[T]]) -> "StoredPrompts[T]":
        """Store the items, and return a sequence of them."""
        chunks = [np.empty(0, _ENTRY)]
        for batch in batched(items, _ITEMS_PER_WRITE):
            pickles = [self._pickle(item) for item, *_ in batch]
            offset, entries = self.file.append(b"".join(pickles)), []
            for data, (item, row, ids, columns) in zip(pickles, batch, strict=True):
                names = self.names.setdefault(frozenset(columns), len(self.names))
                entries.append((offset if data else len(self.unpicklable), len(data), row, len(ids), max(ids), names))
                if not data:
                    self.unpicklable.append(item)
                offset += len(data)
            chunks.append(np.array(entries, _ENTRY))
        return StoredPrompts(self, np.concatenate(chunks))

    def read(self, offset: int, size: int) -> Any:
        return pickle.loads(self.file.read(offset, size)) if size else self.unpicklable[offset]

    def _pickle(self, item: object) -> bytes:
        try:
            return pickle.dumps(item)
        except UNPICKLABLE:
            return b""


class StoredPrompts[T](Sequence[T]):
    """A sequence of prompts in a shared file. Each lookup returns a new copy."""

    def __init__(self, store: PromptWriter, entries: np.ndarray) -> None:
        self._store, self._entries = store, entries

    @property
    def rows(self) -> np.ndarray:
        return self._entries["row"]

    @property
    def lengths(self) -> np.ndarray:
        return self._entries["tokens"]

    @property
    def top_ids(self) -> np.ndarray:
        """Each prompt's highest token id."""
        return self._entries["top"]

    @property
    def columns(self) -> set[str]:
        """The columns that occur in any row."""
        used = set(np.unique(self._entries["names"]).tolist())
        return {name for names, number in self._store.names.items() if number in used for name in names}

    def select(self, which: np.ndarray | Sequence[int] | slice) -> "StoredPrompts[T]":
        """Return a subset, by a boolean mask, indices or a slice."""
        return StoredPrompts(self._store, self._entries[which])

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> "StoredPrompts[T]": ...
    def __getitem__(self, index: int | slice) -> "T | StoredPrompts[T]":
        return self.select(index) if isinstance(index, slice) else self._store.read(*self._entries.item(index)[:2])

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: "StoredPrompts[T]") -> "StoredPrompts[T]":
        assert other._store is self._store
        return StoredPrompts(self._store, np.concatenate([self._entries, other._entries]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
