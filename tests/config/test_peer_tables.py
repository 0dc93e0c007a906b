"""The tables against the peers' own source. ms-swift is checked if it is installed, or if MS_SWIFT_SOURCE names it."""

import ast
import os
from dataclasses import MISSING, fields
from importlib.metadata import distributions
from pathlib import Path
from runpy import run_path

import pytest
import transformers
import trl

from hybrid_grpo.compat.trl_translation import FLAGS, Translation
from hybrid_grpo.config.peers.megatron import MEGATRON, Megatron
from hybrid_grpo.config.peers.swift import SWIFT, Swift
from hybrid_grpo.config.peers.table import Choice, Status, new_name
from hybrid_grpo.config.peers.trl import TRL
from hybrid_grpo.errors import collect_notices

PROGRAMS = [("RLHFArguments", Swift), ("MegatronRLHFArguments", Megatron)]


@pytest.fixture(scope="module")
def swift_classes():
    """ms-swift's classes of arguments by name. They are read and not imported, as it needs other package versions."""
    installed = [Path(found.locate_file("")) for found in distributions(name="ms-swift")]
    root = os.environ.get("MS_SWIFT_SOURCE") or next(iter(installed), None)
    if root is None:
        pytest.skip("ms-swift is not installed, and MS_SWIFT_SOURCE doesn't name a checkout of it")
    trees = (ast.parse(path.read_bytes()) for path in Path(root, "swift").rglob("*arg*.py"))
    return {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}


def swift_defaults(classes, name):
    """A class's arguments, including the inherited ones, with their defaults. A computed default is None."""
    if name.startswith("Hf"):
        return dict.fromkeys(field.name for field in fields(getattr(transformers, name[2:])) if field.init)
    found = {}
    for base in reversed(classes[name].bases):
        found |= swift_defaults(classes, base.id)
    for line in classes[name].body:
        if isinstance(line, ast.AnnAssign) and not line.target.id.startswith("_"):
            value = line.value
            if isinstance(value, ast.Call):
                value = {keyword.arg: keyword.value for keyword in value.keywords}.get("default")
            found[line.target.id] = ast.literal_eval(value) if value else None
    return found


def test_the_table_has_every_argument_of_trl():
    assert [field.name for field in fields(trl.GRPOConfig) if field.init and field.name not in TRL] == []


def test_no_default_of_trl_is_refused_or_gets_a_notice():
    defaults = {field.name: field.default for field in fields(trl.GRPOConfig) if field.default is not MISSING}
    with collect_notices() as notices:
        translation = Translation({name: value for name, value in defaults.items() if not TRL[name].convert})
    assert (translation.problems, notices) == ([], [])


@pytest.mark.parametrize(("name", "peer"), PROGRAMS)
def test_the_table_has_every_argument_of_ms_swift_and_accepts_its_default(swift_classes, name, peer):
    defaults = swift_defaults(swift_classes, name)
    assert sorted(defaults.keys() - peer.rows.keys()) == []
    assert peer.rows.keys() - defaults.keys() <= {"ENV", "overwrite_output_dir", "save_safetensors"}
    translation = peer(FLAGS)
    for argument, value in defaults.items():
        if value is not None:
            translation.add(argument, str(value), argument)
    with collect_notices():
        translation.finish()
    assert translation.problems == []


def test_megatrons_defaults_are_those_in_its_source(swift_classes):
    defaults = swift_defaults(swift_classes, "MegatronRLHFArguments")
    ours = {name: Megatron.DEFAULTS.get(name, flag.info.default) for name, flag in FLAGS.items()}
    pairs = {name: (value, ours.get(new_name(MEGATRON[name]))) for name, value in defaults.items()}
    differing = {name for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]}
    # --lora_dropout depends on --tuner_type, and the others change no result.
    assert differing == {"lora_dropout", "rlhf_type", "use_hf", "ddp_timeout", "vllm_server_timeout"}


@pytest.mark.parametrize("rows", [SWIFT, MEGATRON, TRL], ids=["swift", "megatron", "trl"])
def test_a_row_leads_to_real_flags_and_calls_no_flag_missing(rows):
    choices = [row.convert.flags.values() for row in rows.values() if isinstance(row.convert, Choice)]
    targets = {new_name(row) for row in rows.values()} | {flag for each in choices for flags in each for flag in flags}
    assert targets - {None} <= FLAGS.keys()
    missing = {name for name in rows.keys() & FLAGS if rows[name].status in (Status.NO_EFFECT, Status.UNSUPPORTED)}
    assert missing == {"dataloader_num_workers"}  # a flag that has no effect itself


def test_the_migration_page_is_current():
    docs = Path(__file__).parents[2] / "docs"
    page = run_path(str(docs / "migrating.py"))["page"]()
    assert (docs / "migrating.md").read_text() == page, "python docs/migrating.py"
    assert [name for name in {*SWIFT, *MEGATRON, *TRL} if f"`{name}`" not in page] == []
