"""Settings as command-line flags."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Literal, NoReturn, TypeAliasType, Union, get_args, get_origin

from pydantic import AliasChoices, ValidationError
from pydantic.fields import FieldInfo

from hybrid_grpo.config.config_file import OtherSettings, read_config_file
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.runtime.errors import UserError, did_you_mean

CONFIG_HELP = "a YAML or JSON file of the same names, such as a run's args.json; flags win"


@dataclass(frozen=True)
class Flag:
    name: str
    info: FieldInfo
    group: type[SettingsGroup]

    @property
    def spellings(self) -> list[str]:
        alias = self.info.validation_alias
        return [str(choice) for choice in alias.choices] if isinstance(alias, AliasChoices) else [self.name]

    @property
    def kind(self) -> Any:
        """Its type, or the first of several."""
        kind: Any = self.info.annotation
        while isinstance(kind, TypeAliasType) or get_origin(kind) in (Union, UnionType):
            kind = kind.__value__ if isinstance(kind, TypeAliasType) else get_args(kind)[0]
        return kind

    @property
    def is_list(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def metavar(self) -> str:
        kind = get_args(self.kind)[0] if self.is_list else self.kind
        if get_origin(kind) is Literal:
            return "|".join(map(str, get_args(kind)))
        return {int: "N", float: "X", bool: "true|false", dict: "JSON"}.get(get_origin(kind) or kind, "TEXT")

    @property
    def default(self) -> str:
        """As it would be typed; empty if there is none, or it is chosen for the user."""
        value = None if self.info.is_required() else self.info.get_default(call_default_factory=True)
        if value is None or value == {}:
            return ""
        return " ".join(map(str, value)) if self.is_list else str(value).lower() if self.kind is bool else str(value)


def flags_of(model: type[SettingsGroup]) -> Iterator[Flag]:
    """A field that is a group stands for that group's flags. Any other field is a flag, but for `OtherSettings`."""
    for name, info in model.model_fields.items():
        if info.annotation is not OtherSettings:
            yield from flags_of(group) if (group := _group(info)) else [Flag(name, info, model)]


@dataclass(frozen=True)
class Command[T: SettingsGroup]:
    name: str
    model: type[T]
    usage: str  # what follows the command's name in --help
    positionals: tuple[str, ...] = ()  # fields that are typed without their name
    required: tuple[str, ...] = ()  # flags that this command needs, though their group doesn't
    defaults: Mapping[str, Any] = field(default_factory=dict)  # stand in for required flags that it doesn't need

    def parse(self, words: Sequence[str]) -> T:
        flags = {flag.name: flag for flag in flags_of(self.model)}
        typed = self._typed(words, flags)
        values, labels = dict(self.defaults), {name: self._label(name) for name in flags}
        others = OtherSettings()
        if (path := typed.pop("config", None)) is not None:
            for name, value, where in _from_file(path, flags):
                if name not in flags:
                    others.values[name], others.labels[name] = value, f"{where}: {name}"
                elif name not in typed:
                    values[name], labels[name] = value, f"{where}: {name}"
        parsed = validated(self.model, values | typed, labels, self.required)
        receivers = [name for name, info in self.model.model_fields.items() if info.annotation is OtherSettings]
        return parsed.model_copy(update=dict.fromkeys(receivers, others))

    def _typed(self, words: Sequence[str], flags: Mapping[str, Flag]) -> dict[str, Any]:
        """Values stay strings here; pydantic converts and checks them."""
        parser = _Parser(f"hybrid-grpo {self.name}", usage=f"%(prog)s {self.usage}", allow_abbrev=False)
        parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)
        titles = dict.fromkeys(flag.group.__doc__ for flag in flags.values())
        sections = {title: parser.add_argument_group(title) for title in titles}
        for name, flag in flags.items():
            if name in self.positionals:
                parser.add_argument(name, metavar=name.upper(), help=flag.info.description)
            else:
                sections[flag.group.__doc__].add_argument(*(f"--{word}" for word in flag.spellings), **_argument(flag))
        given, unknown = parser.parse_known_args([_with_underscores(word) for word in words])
        if unknown:
            word = unknown[0].partition("=")[0]
            if not word.startswith("-"):
                parser.error(f"{unknown[0]!r} belongs to no flag. Put quotes round a value that has spaces")
            known = ["--help", "--config", *(f"--{name}" for name in _by_spelling(flags.values()))]
            raise UserError(f"Unknown flag {word}.{did_you_mean(word, known)} See `{parser.prog} --help`.")
        return vars(given)

    def _label(self, name: str) -> str:
        return name.upper() if name in self.positionals else f"--{name}"


def validated[T: SettingsGroup](
    model: type[T], values: Mapping[str, Any], labels: Mapping[str, str], required: Sequence[str] = ()
) -> T:
    """`values` are flat. `labels` say what an error is to call each flag."""
    flags = {flag.name: flag for flag in flags_of(model)}
    values = {name: _shaped(flags[name], value, labels[name]) for name, value in values.items()}
    problems = [_missing(flags[name], labels[name]) for name in required if not values.get(name)]
    try:
        parsed = model.model_validate(_nested(model, values))
    except ValidationError as error:
        problems = [*_explain(error, model, flags, labels), *problems]
    if problems:
        raise UserError("\n".join(problems))
    return parsed


def _missing(flag: Flag, label: str) -> str:
    return f"{label} is required: {flag.info.description}."


def _explain(
    error: ValidationError, model: type[SettingsGroup], flags: Mapping[str, Flag], labels: Mapping[str, str]
) -> list[str]:
    """One line a flag: a bad item also leaves its list too short, and a union fails once for each member."""
    lines: dict[Any, str] = {}
    for detail in error.errors():
        name = _flag_at(model, detail["loc"])
        message = detail["msg"].removeprefix("Value error, ")
        if name is None:  # a rule between flags, whose message names them
            lines[message] = message
        elif detail["type"] == "missing":
            lines[name] = _missing(flags[name], labels[name])
        else:
            fix = "use true or false" if detail["type"] == "bool_parsing" else message.replace("Input", "the value")
            lines.setdefault(name, f"{labels[name]} can't be {detail['input']!r}: {fix.rstrip('.')}.")
    return list(lines.values())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


def _argument(flag: Flag) -> dict[str, Any]:
    text = f"{flag.info.description}" + (f" (default: {flag.default})" if flag.default else "")
    options = {
        "dest": flag.name,
        "default": argparse.SUPPRESS,
        "help": text.replace("%", "%%"),
        "metavar": flag.metavar,
    }
    if flag.kind is bool:
        return options | {"nargs": "?", "const": "true"}
    return options | {"nargs": "+", "action": "extend"} if flag.is_list else options


def _with_underscores(word: str) -> str:
    flag, equals, value = word.partition("=")
    if not flag.startswith("--") or " " in flag:
        return word
    return "--" + flag[2:].replace("-", "_") + equals + value


def _by_spelling(flags: Iterable[Flag]) -> dict[str, Flag]:
    return {spelling: flag for flag in flags for spelling in flag.spellings}


def _from_file(path: str, flags: Mapping[str, Flag]) -> Iterator[tuple[str, Any, str]]:
    """Yields the file's settings. A file describes a whole run, so those of `train` are known to every command."""
    known = _by_spelling([*flags_of(Settings), *flags.values()])
    seen = set()
    for key, value, where in read_config_file(path):
        flag = known.get(key.removeprefix("--").replace("-", "_"))
        if flag is None:
            raise UserError(f"{where}: {key} is no setting.{did_you_mean(key, known)} The keys are the flags' names.")
        if flag.name in seen:
            raise UserError(f"{where}: {flag.name} is set twice. Keep one.")
        seen.add(flag.name)
        if not (value is None and flag.info.default is None):
            yield flag.name, value, where


def _shaped(flag: Flag, value: Any, label: str) -> Any:
    if flag.is_list and not isinstance(value, list | tuple):
        return [value]
    if get_origin(flag.kind) is dict and isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            fix = """write a JSON object in quotes, like '{"name": "value"}'"""
            raise UserError(f"{label} can't be {value!r:.200}: {fix}.") from error
    return value


def _group(info: FieldInfo) -> type[SettingsGroup] | None:
    kind = info.annotation
    return kind if isinstance(kind, type) and issubclass(kind, SettingsGroup) else None


def _nested(model: type[SettingsGroup], values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {}
    for name, info in model.model_fields.items():
        if group := _group(info):
            nested[name] = _nested(group, values)
        elif name in values:
            nested[name] = values[name]
    return nested


def _flag_at(model: type[SettingsGroup], location: Sequence[Any]) -> str | None:
    """The flag that one of pydantic's errors is about, or None if it is about a whole group."""
    if not location:
        return None
    group = _group(model.model_fields[location[0]])
    return _flag_at(group, location[1:]) if group else location[0]
