"""The file that --config names."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from hybrid_grpo.runtime.errors import UserError

type Entry = tuple[str, Any, str]  # a key, its value, and where it stands

_FIX = "Write one `name: value` on each line, as in `learning_rate: 1e-6`."


def read_config_file(name: str) -> list[Entry]:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"--config {name} can't be read: {error.strerror}. Give a YAML or JSON file.") from error
    return _json_entries(name, data) if path.suffix.lower() == ".json" else _yaml_entries(name, data)


def _json_entries(name: str, data: bytes) -> list[Entry]:
    try:
        values, pairs = json.loads(data), json.loads(data, object_pairs_hook=list)  # the second keeps a repeated key
    except ValueError as error:
        raise UserError(f"--config {name} is not valid JSON ({error}). Correct it, and save it as UTF-8.") from error
    if not isinstance(values, dict):
        raise UserError(f'--config {name} holds no settings. Write one JSON object, like {{"learning_rate": 1e-6}}.')
    return [(key, values[key], name) for key, _ in pairs]


def _yaml_entries(name: str, data: bytes) -> list[Entry]:
    try:
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"--config {name} holds no settings. {_FIX}")
        return [
            (str(key.value), _value(loader, node), f"{name}, line {key.start_mark.line + 1}")
            for key, node in root.value
        ]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{name}{line}: invalid YAML ({error.problem}). {_FIX}") from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"--config {name} is not UTF-8 text ({error.reason}). Save the file as UTF-8.") from error


def _value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """Words stay text, as on a command line: YAML would make 8 of `010`, False of `no`, and a date of `2025-01-31`."""
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        return node.value
    return loader.construct_object(node, deep=True)
