"""The bar that a large dataset shows while it loads."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):
    monitor_interval = 0  # no thread: the ranks may be forked from this process


def progress(name: object, items: Iterable[Any] | None = None, total: int | None = None, unit: str = "row") -> tqdm:
    """Only on a terminal, and only after a second. Rows are tokenized as they are read, so it covers both."""
    return _Bar(items, str(name), total, unit=unit, unit_scale=True, disable=None, leave=False, delay=1)
