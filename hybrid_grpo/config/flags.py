"""The settings as command-line flags."""

import argparse
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from pydantic import AliasChoices, ValidationError
from pydantic.fields import FieldInfo

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.runtime.errors import UserError, did_you_mean


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


def parse_flags(program: str, words: Sequence[str]) -> Settings:
    parser = _Parser(program, usage="%(prog)s --model M --dataset D --reward_funcs F [flags]", allow_abbrev=False)
    flags = ["--help"]
    for group in Settings.groups().values():
        section = parser.add_argument_group(group.__doc__)
        for name, field in group.model_fields.items():
            aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
            spellings = [f"--{alias}" for alias in aliases]
            section.add_argument(*spellings, dest=name, default=argparse.SUPPRESS, **_argument(field))
            flags += spellings
    given, unknown = parser.parse_known_args([_with_underscores(word) for word in words])
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            parser.error(f"{unknown[0]!r} belongs to no flag. Put quotes round a value that has spaces")
        raise UserError(f"Unknown flag {word}.{did_you_mean(word, flags)} See `{program} --help`.")
    try:
        return Settings.from_flat(vars(given))
    except ValidationError as error:
        raise UserError("\n".join(_explain(detail) for detail in error.errors())) from error


def _with_underscores(word: str) -> str:
    flag, equals, value = word.partition("=")
    if not flag.startswith("--") or " " in flag:
        return word
    return "--" + flag[2:].replace("-", "_") + equals + value


def _argument(field: FieldInfo) -> dict[str, Any]:
    """Values stay strings here; pydantic converts and checks them."""
    kind: Any = field.annotation
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    default = "" if field.is_required() or field.default in (None, ()) else f" (default: {field.default})".lower()
    options: dict[str, Any] = {
        "help": f"{field.description}{default}",
        "metavar": {int: "N", float: "X"}.get(kind, "TEXT"),
    }
    if kind is bool:
        return options | {"nargs": "?", "const": "true", "metavar": "true|false"}
    if get_origin(kind) is tuple:
        return options | {"nargs": "+", "action": "extend", "metavar": "VALUE"}
    if get_origin(kind) is Literal:
        return options | {"metavar": "|".join(get_args(kind))}
    return options


def _explain(detail: Mapping[str, Any]) -> str:
    if len(detail["loc"]) == 1:  # a rule between flags, whose message names them
        return str(detail["ctx"]["error"])
    group, name = detail["loc"][:2]
    if detail["type"] == "missing":
        return f"--{name} is required: {Settings.groups()[group].model_fields[name].description}."
    fix = "use true or false" if detail["type"] == "bool_parsing" else detail["msg"].replace("Input", "the value", 1)
    return f"--{name} can't be {detail['input']!r}: {fix}."
