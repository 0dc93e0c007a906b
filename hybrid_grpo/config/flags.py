"""Turns groups of settings into command-line flags, and reads the file that --config names."""

import argparse
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NoReturn, TypeAliasType, Union, get_args, get_origin

import yaml
from pydantic import AliasChoices, ValidationError
from pydantic.fields import FieldInfo

from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError, did_you_mean, first_line
from hybrid_grpo.files import read_text

type Entry = tuple[str, Any, str]  # a key, its value, and its place in the file

DRY_RUN_KEY = "data"  # what a dry run adds to the settings that it prints
MAX_VALUES = 100_000  # nested YAML aliases can expand to billions of values
_FIX = "Write one `name: value` on each line, as in `learning_rate: 1e-6`."
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|(0|[1-9]\d*)?\.\d*([eE][-+]?\d+)?)")

CONFIG_HELP = "a YAML or JSON file of settings by flag name, such as a run's args.json; flags override it"


@dataclass(frozen=True)
class OtherSettings:
    """The settings of `train` in a --config file that this command has no flags for.

    A field of this type receives them, unvalidated.
    """

    values: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # how an error message names each setting


def read_config_file(name: str) -> list[Entry]:
    """Return the entries of a YAML or JSON file, in order and with any repeated keys."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        raise UserError(f"--config {name} can't be read: no such file. Give a YAML or JSON file.")
    try:
        entries = (_json_entries if path.suffix.lower() == ".json" else _yaml_entries)(name, read_text(path))
    except RecursionError as error:
        raise UserError(f"--config {name} is nested too deep, or holds itself. {_FIX}") from error
    return [
        (key.strip(), value, where)
        for key, value, where in entries
        if not (key == DRY_RUN_KEY and isinstance(value, dict) and "rows" in value)
    ]


def _json_entries(name: str, text: str) -> list[Entry]:
    try:
        values, pairs = json.loads(text), json.loads(text, object_pairs_hook=list)  # the second keeps a repeated key
    except ValueError as error:
        raise UserError(f"--config {name} is not valid JSON ({error}). Correct it.") from error
    if not isinstance(values, dict):
        raise UserError(f'--config {name} holds no settings. Write one JSON object, like {{"learning_rate": 1e-6}}.')
    return [(key, values[key], name) for key, _ in pairs]


def _yaml_entries(name: str, text: str) -> list[Entry]:
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{name}{line}: invalid YAML ({error.problem}). {_FIX}") from error
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}, line {number}: YAML allows no {text[error.position]!a}. Remove it.") from error
    except (ValueError, OverflowError) as error:  # from an escape such as \UFFFFFFFF
        raise UserError(f"--config {name}: invalid YAML ({error}). {_FIX}") from error
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {name} holds no settings. {_FIX}")
    _keep_text(name, root)
    entries = []
    for key, node in root.value:
        where = f"{name}, line {key.start_mark.line + 1}"
        try:
            entries.append((str(key.value), _value(loader, node), where))
        except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # PyYAML trusts a tag like !!int
            raise UserError(f"{where}: invalid YAML ({first_line(error)}). {_FIX}") from error
    return entries


def _keep_text(name: str, root: yaml.Node) -> None:
    """Mark ambiguous scalars as strings.

    Inside a mapping, YAML would read `007` as 7, `1:30` as 90, `2025-01-31` as a date, and a key `no` as False.
    """
    nodes = [(root, False)]
    for node, is_key in nodes:
        if len(nodes) > MAX_VALUES:
            raise UserError(f"--config {name} has over {MAX_VALUES:,} values, or holds itself. Use fewer aliases.")
        kind = node.tag.rpartition(":")[2]
        if isinstance(node, yaml.MappingNode):
            nodes += [pair for key, value in node.value for pair in ((key, True), (value, False))]
        elif isinstance(node, yaml.SequenceNode):
            nodes += [(item, False) for item in node.value]
        elif kind not in ("null", "merge") and (
            is_key or not (kind == "bool" or (kind in ("int", "float") and _PLAIN_NUMBER.fullmatch(node.value)))
        ):
            node.tag = "tag:yaml.org,2002:str"


def _value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """Return a node's value.

    Scalars stay strings, as on a command line: YAML would read `no` as False and `1.10` as 1.1.
    """
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return node.value
    return loader.construct_object(node, deep=True)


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

    def parse(self, words: Sequence[str]) -> T:
        """Return the validated settings. Command-line flags override the --config file."""
        flags = {flag.name: flag for flag in flags_of(self.model)}
        typed = self._parse_words(words, flags)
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

    def _parse_words(self, words: Sequence[str], flags: Mapping[str, Flag]) -> dict[str, Any]:
        """Return the flags on the command line. The values stay strings, for pydantic to convert and check."""
        parser = _Parser(f"hybrid-grpo {self.name}", usage=f"%(prog)s {self.usage}", allow_abbrev=False)
        parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)
        titles = dict.fromkeys(flag.group.__doc__ for flag in flags.values())
        sections = {title: parser.add_argument_group(title) for title in titles}
        for name, flag in flags.items():
            if name in self.positionals:
                count = "+" if flag.is_list else None
                parser.add_argument(name, nargs=count, metavar=name.upper(), help=flag.info.description)
            else:
                sections[flag.group.__doc__].add_argument(
                    *(f"--{word}" for word in flag.spellings), **_argparse_options(flag)
                )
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


def _from_file(path: str, flags: Mapping[str, Flag]) -> Iterator[tuple[str, Any, str]]:
    """Yield the settings in a --config file.

    A file describes a whole run, so every command accepts those of `train`.
    """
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
