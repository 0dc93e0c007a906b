"""Turns groups of settings into command-line flags, and parses a command line with its --config file."""

import argparse
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Annotated, Any, Literal, NoReturn, TypeAliasType, Union, get_args, get_origin

from pydantic import AliasChoices, ValidationError
from pydantic.fields import FieldInfo

from hybrid_grpo.config.config_file import read_config_file
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.peers.megatron import MEGATRON
from hybrid_grpo.config.peers.swift import Swift
from hybrid_grpo.config.peers.table import new_name
from hybrid_grpo.config.peers.translation import Translation
from hybrid_grpo.config.peers.trl import TRL
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError, did_you_mean

CONFIG_HELP = "a YAML or JSON file of settings by flag name, such as a run's args.json; flags override it"
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class OtherSettings:
    """The settings of `train` in a --config file that this command has no flags for.

    A field of this type receives them, unvalidated.
    """

    values: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # how an error message names each setting


@dataclass(frozen=True)
class Flag:
    """A field of a settings group, seen as a command-line flag."""

    name: str
    info: FieldInfo
    group: type[SettingsGroup]

    @property
    def spellings(self) -> list[str]:
        alias = self.info.validation_alias
        return [str(choice) for choice in alias.choices] if isinstance(alias, AliasChoices) else [self.name]

    @property
    def kind(self) -> Any:
        """The flag's type, or the first member of a union."""
        kind: Any = self.info.annotation
        while isinstance(kind, TypeAliasType) or get_origin(kind) in (Union, UnionType, Annotated):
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
        """The default as it would be typed. Empty if there is none, or if it is chosen automatically."""
        value = None if self.info.is_required() else self.info.get_default(call_default_factory=True)
        if value is None or value == {}:
            return ""
        if self.is_list:
            return " ".join(map(str, value))
        return str(value).lower() if self.kind is bool else str(value)


def flags_of(model: type[SettingsGroup]) -> Iterator[Flag]:
    """Yield the flags of a group, including those of its nested groups."""
    for name, info in model.model_fields.items():
        if group := _group(info):
            yield from flags_of(group)
        elif info.annotation is not OtherSettings:
            yield Flag(name, info, model)


@dataclass(frozen=True)
class Command[T: SettingsGroup]:
    """A subcommand of `hybrid-grpo` and its settings."""

    name: str
    model: type[T]
    usage: str  # what follows the command's name in --help
    positionals: tuple[str, ...] = ()  # fields that are typed without their name
    required: tuple[str, ...] = ()  # flags that this command needs, though their group doesn't
    defaults: Mapping[str, Any] = field(default_factory=dict)  # placeholders for required flags that it doesn't need
    peer: type[Translation] = Swift  # the program whose arguments it takes in a file, and as flags if it is like train

    def parse(self, words: Sequence[str]) -> T:
        """Return the settings, or raise one UserError with every problem. Flags override the --config file."""
        flags = {flag.name: flag for flag in flags_of(self.model)}
        groups = {flag.name: flag.group for flag in flags_of(Settings)}
        translation = self.peer(groups, [name for name, flag in flags.items() if flag.group is not groups.get(name)])
        typed = self._parse_words(words, flags, translation.mistakes)
        path = typed.pop("config", None)
        for name, value in typed.items():
            translation.add(name, value, self._label(name))
        translation.keep_flags()
        if path is not None:
            for name, value, where in self._from_file(path, flags, translation.mistakes):
                if name not in typed:
                    translation.add(name, value, f"{where}: {name}")
        translation.finish()

        given = {**self.defaults, **translation.defaults, **translation.flags}
        labels = {name: self._label(name) for name in (*flags, *given)} | translation.labels
        values = {name: value for name, value in given.items() if name in flags}
        parsed = validated(self.model, values, labels, self.required, translation.problems)
        rest = [name for name in given if name not in flags]
        others = OtherSettings({name: given[name] for name in rest}, {name: labels[name] for name in rest})
        receivers = [name for name, info in self.model.model_fields.items() if info.annotation is OtherSettings]
        return parsed.model_copy(update=dict.fromkeys(receivers, others))

    def _parse_words(self, words: Sequence[str], flags: Mapping[str, Flag], mistakes: list[str]) -> dict[str, Any]:
        """Return the arguments on the command line. The values stay strings, for pydantic to convert and check."""
        is_like_train = any(info.annotation is Settings for info in self.model.model_fields.values())
        rows = self.peer.rows if is_like_train else {}
        if is_like_train and words and words[0].endswith(CONFIG_SUFFIXES) and not words[0].startswith("-"):
            words = ["--config", *words]  # as in `swift rlhf run.yaml`
        parser = _Parser(f"hybrid-grpo {self.name}", usage=f"%(prog)s {self.usage}", allow_abbrev=False)
        parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)
        titles = dict.fromkeys(flag.group.__doc__ for flag in flags.values())
        sections = {title: parser.add_argument_group(title) for title in titles}
        for name, flag in flags.items():
            if name in self.positionals:
                count = "+" if flag.is_list else None
                parser.add_argument(name, nargs=count, metavar=name.upper(), help=flag.info.description)
                continue
            options = _argparse_options(flag)
            if name in rows and rows[name].kind is list and not flag.is_list:  # so that its row can refuse several
                options["nargs"] = "+"
            sections[flag.group.__doc__].add_argument(*(f"--{word}" for word in flag.spellings), **options)
        peer_only = rows.keys() - _by_spelling(flags.values()).keys()
        for name in peer_only:
            parser.add_argument(f"--{name}", nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)

        given, unknown = parser.parse_known_args([_with_underscores(word) for word in words])
        if unknown and not unknown[0].startswith("-"):
            parser.error(f"{unknown[0]!r} belongs to no flag. Put quotes round a value that has spaces")
        known = ["help", "config", *_by_spelling(flags.values()), *sorted(peer_only)]
        for word in dict.fromkeys(word.partition("=")[0] for word in unknown):
            if word == unknown[0].partition("=")[0] or word.startswith("--"):  # any other word is a flag's value
                mistakes.append(
                    f"Unknown flag {word}.{_hint(word.lstrip('-'), known, '--')} See `{parser.prog} --help`."
                )
        return {name: _from_words(value) if name in peer_only else value for name, value in vars(given).items()}

    def _from_file(self, path: str, flags: Mapping[str, Flag], mistakes: list[str]) -> Iterator[tuple[str, Any, str]]:
        """Yield the arguments in a --config file.

        A file describes a whole run, so every command accepts those of `train`.
        """
        ours = _by_spelling([*flags_of(Settings), *flags.values()])
        seen = set()
        for key, value, where in read_config_file(path):
            name = key.removeprefix("--").replace("-", "_")
            flag = ours.get(name)
            name = flag.name if flag else name
            if flag is None and name not in self.peer.rows:
                hint = _hint(name, [*ours, *self.peer.rows], "")
                mistakes.append(f"{where}: {key} is no setting.{hint} The keys are the flags' names.")
            elif name in seen:
                mistakes.append(f"{where}: {name} is set twice. Keep one.")
            elif value is not None or (flag and flag.info.default is not None):
                yield name, value, where
            seen.add(name)

    def _label(self, name: str) -> str:
        return name.upper() if name in self.positionals else f"--{name}"


def validated[T: SettingsGroup](
    model: type[T],
    values: Mapping[str, Any],
    labels: Mapping[str, str],
    required: Sequence[str] = (),
    problems: Sequence[str] = (),
) -> T:
    """Build `model` from values by flag name, or raise one UserError that lists every problem.

    `labels` say how an error message names each flag. `problems` are those that the caller has found already.
    """
    flags = {flag.name: flag for flag in flags_of(model)}
    values = {name: _coerce(flags[name], value, labels[name]) for name, value in values.items()}
    missing = [_missing_message(flags[name], labels[name]) for name in required if not values.get(name)]
    try:
        parsed = model.model_validate(_nest(model, values))
    except ValidationError as error:
        problems = [*problems, *_explain(error, model, flags, labels)]
    if problems or missing:
        raise UserError("\n".join([*problems, *missing]))
    return parsed


def _missing_message(flag: Flag, label: str) -> str:
    return f"{label} is required: {flag.info.description}."


def _explain(
    error: ValidationError, model: type[SettingsGroup], flags: Mapping[str, Flag], labels: Mapping[str, str]
) -> list[str]:
    """Return one message per flag. pydantic may report several errors for one list or union."""
    lines: dict[Any, str] = {}
    for detail in error.errors():
        name = _flag_at(model, detail["loc"])
        message = detail["msg"].removeprefix("Value error, ")
        if name is None:  # a rule between flags, whose message names them
            lines[message] = message
        elif detail["type"] == "missing":
            lines[name] = _missing_message(flags[name], labels[name])
        else:
            fix = "use true or false" if detail["type"] == "bool_parsing" else message.replace("Input", "the value")
            lines.setdefault(name, f"{labels[name]} can't be {detail['input']!r}: {fix.rstrip('.')}.")
    return list(lines.values())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


def _argparse_options(flag: Flag) -> dict[str, Any]:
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


def _from_words(words: list[str]) -> Any:
    """Return the value of a peer's flag: true without a word, else its word, or its list of words."""
    return words if len(words) > 1 else next(iter(words), "true")


def _hint(name: str, known: Sequence[str], dashes: str) -> str:
    """Return a sentence about an unknown name, with a leading space: our name for it, or a near miss. May be empty."""
    for rows in (MEGATRON, TRL):
        if name in rows and (ours := new_name(rows[name])) in known:
            return f" Here it is called {dashes}{ours}."
    if name in MEGATRON.keys() - Swift.rows.keys():
        return " It belongs to `hybrid-grpo megatron rlhf`."
    return did_you_mean(f"{dashes}{name}", [f"{dashes}{word}" for word in known])


def _coerce(flag: Flag, value: Any, label: str) -> Any:
    """Wrap a single value of a list flag in a list, and parse the JSON of a dict flag."""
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


def _nest(model: type[SettingsGroup], values: Mapping[str, Any]) -> dict[str, Any]:
    """Sort flat values into the nested groups of `model`."""
    nested = {}
    for name, info in model.model_fields.items():
        if group := _group(info):
            nested[name] = _nest(group, values)
        elif name in values:
            nested[name] = values[name]
    return nested


def _flag_at(model: type[SettingsGroup], location: Sequence[Any]) -> str | None:
    """Return the flag that a pydantic error is about, or None if it is about a whole group."""
    if not location:
        return None
    group = _group(model.model_fields[location[0]])
    return _flag_at(group, location[1:]) if group else location[0]
