"""Reads the YAML or JSON file that --config names."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from hybrid_grpo.errors import UserError, first_line
from hybrid_grpo.files import read_text

type Entry = tuple[str, Any, str]  # a key, its value, and its place in the file

DRY_RUN_KEY = "data"  # what a dry run adds to the settings that it prints
MAX_VALUES = 100_000  # nested YAML aliases can expand to billions of values
_FIX = "Write one `name: value` on each line, as in `learning_rate: 1e-6`."
_PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|(0|[1-9]\d*)?\.\d*([eE][-+]?\d+)?)")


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
