"""--columns: other names for columns, and columns made of what is nested in one."""

from collections.abc import Mapping
from typing import Any

from hybrid_grpo.data.conversation import is_blank
from hybrid_grpo.data.row import Row
from hybrid_grpo.runtime.errors import UserError, did_you_mean

_ABSENT = object()


class ColumnMap:
    """It serves all of a run's datasets, so a name need be in only one of them."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names
        self._unfound = dict.fromkeys(names)
        self._offered: dict[str, None] = {}  # what the rows had instead
        self._replaced: dict[str, str] = {}

    @property
    def notices(self) -> list[str]:
        return [
            f"--columns: {self._names[old]} replaces a column of that name with {old} (first: {where})."
            for old, where in self._replaced.items()
        ]

    def apply(self, row: Row) -> Row:
        """A column is renamed. A value at a dotted path is copied, and its column stays whole."""
        if not self._names:
            return row
        kept, made, origins = dict(row.columns), dict[str, Any](), dict[str, str]()
        for old, new in self._names.items():
            if (key := _key(row.columns, old)) is not None:
                value = row.columns[key]
                kept.pop(key, None)
            elif (value := _nested(row.columns, old)) is _ABSENT:
                continue
            self._unfound.pop(old, None)
            if is_blank(made.get(new)):
                made[new], origins[new] = value, old
            elif not is_blank(value):
                raise UserError(f"{row.where}: --columns makes both {origins[new]} and {old} into {new}. Keep one.")
        for new, value in made.items():
            if not is_blank(kept.get(new)) and (is_blank(value) or kept[new] != value):
                self._replaced.setdefault(origins[new], row.where)
        if self._unfound and len(self._offered) < 100:
            self._offered |= dict.fromkeys(_paths(row.columns))
        return Row(kept | made, row.where)

    def check_found(self) -> None:
        for old in self._unfound:
            raise UserError(
                f"--columns: no row has {old}.{did_you_mean(old, self._offered)} Columns found: "
                f'{", ".join(self._offered)}. Write each pair as "name in the file": "new name".'
            )


def _key(columns: Mapping[str, Any], name: str) -> str | None:
    if name in columns:
        return name
    return next((key for key in columns if str(key).strip().lower() == name.strip().lower()), None)


def _nested(value: Any, path: str) -> Any:
    for part in path.split("."):
        if isinstance(value, Mapping) and (key := _key(value, part)) is not None:
            value = value[key]
        elif isinstance(value, list) and part.removeprefix("-").isdecimal() and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        else:
            return _ABSENT
    return value


def _paths(columns: Mapping[str, Any]) -> list[str]:
    inner = [f"{name}.{key}" for name, value in columns.items() if isinstance(value, Mapping) for key in value]
    return [*map(str, columns), *inner]
