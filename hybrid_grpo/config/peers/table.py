"""A row of a table of another program's arguments, and the functions that write rows."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePath
from typing import Any

type Flags = Mapping[str, Any]
type Table = Mapping[str, Argument]

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}


class Status(Enum):
    SAME = "the same flag here"
    TRANSLATED = "translated"
    NO_EFFECT = "no effect"
    UNSUPPORTED = "not supported"


class Unsupported(Exception):
    """Raised by a row's `convert` for a value that it can't translate. The message names the feature and the fix."""


@dataclass(frozen=True)
class Argument:
    """What one argument of ms-swift or TRL means here."""

    name: str
    status: Status
    note: str = ""  # what it becomes, why it has no effect, or which feature is missing and what to do instead
    neutral: tuple[Any, ...] = ()  # values that ask for nothing; GRPOConfig's default is the first
    convert: Callable[[Any], Flags] | None = None
    kind: Any = str  # the type of its value; with `list`, the flag takes several words

    def is_neutral(self, value: Any) -> bool:
        """Return whether the value asks for nothing, or for what happens anyway."""
        if self.status is Status.NO_EFFECT and parsed(value) is False:
            return True
        is_unset = self.status is not Status.TRANSLATED and parsed(value) in (None, "", [], {})
        return is_unset or any(is_same(value, neutral) for neutral in self.neutral)


@dataclass(frozen=True)
class Choice:
    """A `convert` function for an argument with a few values."""

    flags: Mapping[Any, Flags]  # by value

    def __call__(self, value: Any) -> Flags:
        for choice, flags in self.flags.items():
            if is_same(value, choice):
                return flags
        raise Unsupported(f"use {' or '.join(map(str, self.flags))}")


def table(*groups: Iterable[Argument], base: Table | None = None) -> Table:
    """Return the rows by name. They replace the rows of `base` that have the same names."""
    rows: dict[str, Argument] = {}
    for row in (row for group in groups for row in group):
        if rows.setdefault(row.name, row) is not row:
            raise ValueError(f"{row.name} has two rows")
    return {**(base or {}), **rows}


def same(names: str) -> list[Argument]:
    """Return rows for arguments that are our flags too, with the same meaning."""
    return [Argument(name, Status.SAME) for name in names.split()]


def same_except(name: str, feature: str, *refused: str) -> list[Argument]:
    """Return the row of one of our flags that lacks some of the program's values."""

    def convert(value: Any) -> Flags:
        if value in refused:
            raise Unsupported(feature)
        return {name: value}

    return translated(name, f"the same flag, except for {' and '.join(f'`{value}`' for value in refused)}", convert)


def renamed(**flags: str) -> list[Argument]:
    """Return rows for other spellings of our flags."""
    return [Argument(name, Status.TRANSLATED, f"`{flag}`", convert=_To(flag)) for name, flag in flags.items()]


def translated(name: str, note: str, convert: Callable[[Any], Flags], kind: Any = str) -> list[Argument]:
    """Return the row of an argument that `convert` turns into flags."""
    return [Argument(name, Status.TRANSLATED, note, convert=convert, kind=kind)]


def chosen(name: str, note: str, flags: Mapping[Any, Flags]) -> list[Argument]:
    """Return the row of an argument whose values each set some flags. Other values are refused."""
    return translated(name, note, Choice(flags), type(next(iter(flags))))


def combined(note: str, **kinds: Any) -> list[Argument]:
    """Return rows for arguments that only mean something together with others. `Translation.finish` reads them."""
    return [row for name, kind in kinds.items() for row in translated(name, note, lambda _: {}, kind)]


def no_effect(reason: str, names: str = "", /, **defaults: Any) -> list[Argument]:
    """Return rows for arguments that can't change the result. A keyword gives a value that needs no notice."""
    return _rows(Status.NO_EFFECT, reason, names, defaults)


def unsupported(feature: str, names: str = "", /, **neutral: Any) -> list[Argument]:
    """Return rows for arguments that are refused, except at None and at a neutral value or a tuple of such values."""
    return _rows(Status.UNSUPPORTED, feature, names, neutral)


def _rows(status: Status, note: str, names: str, neutral: Mapping[str, Any]) -> list[Argument]:
    rows = [Argument(name, status, note) for name in names.split()]
    for name, value in neutral.items():
        values = value if isinstance(value, tuple) else (value,)
        kind = next(type(value) for value in values if value is not None)
        rows.append(Argument(name, status, note, values, kind=kind))
    return rows


@dataclass(frozen=True)
class _To:
    flag: str

    def __call__(self, value: Any) -> Flags:
        return {self.flag: value}


def new_name(row: Argument) -> str | None:
    """Return our name for an argument that is only spelled differently, or not at all."""
    if row.status is Status.SAME:
        return row.name
    return row.convert.flag if isinstance(row.convert, _To) else None


def plain(value: Any) -> Any:
    """Convert paths, enums and tuples to the plain values that flags take."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def parsed(value: Any) -> Any:
    """Return the boolean, number or JSON value that a word of a command line spells, or else the value as it is."""
    if not isinstance(value, str):
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    for read in (int, float, json.loads):
        try:
            return read(value)
        except (ValueError, RecursionError):
            continue
    return value


def is_same(value: Any, other: Any) -> bool:
    """Return whether a typed value means `other`."""
    return bool(value == other or parsed(value) == other)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_dict(value: Any) -> Mapping[str, Any]:
    """Return the mapping that the value is, or spells in JSON."""
    if not isinstance(mapping := parsed(value) or {}, Mapping):
        raise Unsupported("""give a dict, or a JSON object in quotes, like '{"name": "value"}'""")
    return mapping


def keys_of(**flags: str) -> Callable[[Any], Flags]:
    """Return a `convert` function for a dict argument, which turns each of these keys into a flag."""

    def convert(value: Any) -> Flags:
        given = {key: item for key, item in as_dict(value).items() if item is not None}
        if others := [str(key) for key in given if key not in flags]:
            raise Unsupported(f"remove {', '.join(others)}, because the only keys are {', '.join(flags)}")
        return {flags[key]: item for key, item in given.items()}

    return convert
