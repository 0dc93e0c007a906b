"""Whatever is typed or saved as a config, it gives settings that a run can record, or a UserError."""

import json
from contextlib import suppress
from importlib import import_module

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hybrid_grpo.cli.main import COMMANDS
from hybrid_grpo.config.flags import flags_of
from hybrid_grpo.errors import UserError

SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
PARSERS = {name: import_module(f"hybrid_grpo.cli.{name}").COMMAND for name in COMMANDS}
NEEDED = {"model": "m", "dataset": "d", "reward_funcs": "format", "gpus": "1", "gpu_memory_gb": "80", "to": "hf"}
ODD = [
    *("0", "1", "2", "-1", "0.5", "007", "1e999", "nan", "1:30", "2025-13-45", "true", "no", "none", "null"),
    *("", " ", "-", "--", "=", "~nobody", "%s", "\udce9", "{}", "[]", "[[1]]", '{"a": "b"}', '{"a": NaN}'),
    '{"a": "\\ud83d"}',
]
HUGE = ["9" * 5000, "[" * 5000, '{"a": ' * 300 + "1" + "}" * 300]
YAML = ["&a [*a]", "*b", "{a: !!bool x}", "{[a]: 1}", "{<<: 1}", "!x y", '"\\UFFFFFFFF"', "{a: .nan}", "{a: !!set {}}"]
WORDS = st.sampled_from(ODD) | st.text(st.characters(exclude_characters="\0"), max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def commands(draw, values):
    """A command, the words that it needs, and some of its flags with values."""
    command = PARSERS[draw(st.sampled_from(["train", *PARSERS]))]
    flags = {flag.name: flag for flag in flags_of(command.model)}
    words = [*command.positionals, *(f"--{name}={value}" for name, value in NEEDED.items() if name in flags)]
    mappings = [name for name, flag in flags.items() if flag.metavar == "JSON"]
    names = st.sampled_from(list(flags)) | st.sampled_from([*mappings, "config"]) | WORDS.map(lambda word: f"x{word}")
    return command, words, draw(st.dictionaries(st.sampled_from(list(flags)) | names, values, min_size=1, max_size=2))


def parse(command, words):
    with suppress(UserError):
        flat = command.parse(words).flat()
        assert json.loads(json.dumps(flat, allow_nan=False)) == flat


@SEEDED
@given(commands(st.lists(st.sampled_from(HUGE) | WORDS.filter(lambda word: not word.startswith("-h")), max_size=2)))
def test_any_words_give_settings_or_a_message(drawn):
    command, words, flags = drawn
    parse(command, words + [word for name, values in flags.items() for word in (f"--{name}", *values)])


@SEEDED
@given(commands(WORDS | st.sampled_from(YAML)))
def test_any_yaml_gives_settings_or_a_message(tmp_path, drawn):
    command, words, flags = drawn
    text = "".join(f"{name}: {value}\n" for name, value in flags.items())
    (tmp_path / "a.yaml").write_text(text, errors="replace")
    parse(command, [*words, f"--config={tmp_path}/a.yaml"])


@SEEDED
@given(commands(VALUES))
def test_any_json_gives_settings_or_a_message(tmp_path, drawn):
    command, words, flags = drawn
    (tmp_path / "a.json").write_text(json.dumps(flags))
    parse(command, [*words, f"--config={tmp_path}/a.json"])
