"""A hub id works wherever `from_pretrained` does, and a run keeps the commit that it began with."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.rewards.test_models import write_classifier
from tests.support import command
from tests.support.hub_mirror import hub_mirror
from tests.support.tiny import write_tiny_model

POLICY, REFERENCE, JUDGE = "tests/policy", "tests/reference", "tests/judge"
OPEN = f"""
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.initial_weights import StoredModel
source = ModelSource.open({POLICY!r})
StoredModel.open(source)
print(type(source.load_tokenizer(trust_remote_code=True)).__name__)
"""


@pytest.fixture
def mirror(tmp_path):
    with hub_mirror(tmp_path / "hub-home") as mirror:
        yield mirror


def succeed(mirror, *words, **variables):
    done = mirror.python(*words, **variables)
    assert done.returncode == 0, done.stderr
    return done


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_sharded_model(folder, seed=0):
    model = AutoModelForCausalLM.from_pretrained(write_tiny_model(folder, seed=seed))
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="400KB")
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    return folder


def test_a_run_trains_from_a_mirror_that_lists_no_files_and_resumes_with_its_commits(mirror, tmp_path):
    def publish(seed):
        folder = tmp_path / f"seed-{seed}"
        return {
            POLICY: write_sharded_model(folder / "policy", seed),
            REFERENCE: write_tiny_model(folder / "reference", seed=seed + 1),
            JUDGE: folder / write_classifier(folder / "judge", "no pad" if seed else "pad is eos"),
        }

    first = publish(0)
    commits = {name: mirror.publish(name, folder) for name, folder in first.items()}
    flags = {"tuner_type": "lora", "ref_model": REFERENCE, "reward_model": JUDGE, "resume_from_checkpoint": "auto"}
    succeed(mirror, "-m", "hybrid_grpo", *command.train_words(POLICY, tmp_path, max_steps=1, **flags))
    assert json.loads((tmp_path / "run/checkpoint-1/hybrid_grpo.json").read_text())["hub_commits"] == commits

    for name, folder in publish(10).items():
        mirror.publish(name, folder)
    shutil.rmtree(mirror.home)  # as on another node
    resumed = succeed(mirror, "-m", "hybrid_grpo", *command.train_words(POLICY, tmp_path, max_steps=2, **flags))
    assert commits[POLICY] in resumed.stderr
    flags |= {"ref_model": first[REFERENCE], "reward_model": first[JUDGE]}
    expected = command.train(first[POLICY], tmp_path / "from-folders", max_steps=2, **flags)
    adapter = "checkpoint-2/adapter_model.safetensors"
    torch.testing.assert_close(load_file(tmp_path / "run" / adapter), load_file(expected / adapter), rtol=0, atol=0)

    checkpoint = tmp_path / "run/checkpoint-2"
    succeed(mirror, "-m", "hybrid_grpo", "convert", checkpoint, tmp_path / "merged", "--merge_lora", "true")
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(first[POLICY]), checkpoint)
    torch.testing.assert_close(
        load_file(tmp_path / "merged/model.safetensors"), dict(merged.merge_and_unload().state_dict())
    )

    del mirror.files[POLICY, commits[POLICY]]
    shutil.rmtree(mirror.home)
    refused = mirror.python("-m", "hybrid_grpo", "eval", "--model", checkpoint, "--reward_funcs", "accuracy")
    assert refused.returncode == 2 and f"--revision {commits[POLICY]}" in refused.stderr, refused.stderr


def test_the_cache_that_transformers_filled_is_enough_offline(mirror, tmp_path):
    model = write_sharded_model(tmp_path / "model")
    (model / "tokenizer_unused.json").write_text("{}")
    mirror.publish(POLICY, model)
    mirror.listings = ("revision", "tree")
    load = f"import transformers as t; t.AutoModelForCausalLM.from_pretrained({POLICY!r})"
    succeed(mirror, "-c", f"{load}; t.AutoTokenizer.from_pretrained({POLICY!r})")
    assert (POLICY, "tokenizer_unused.json") not in mirror.downloads
    assert "can't be fetched" not in succeed(mirror, "-c", OPEN, HF_HUB_OFFLINE="1").stderr


def test_a_tokenizers_code_and_its_imports_are_fetched_and_copied_but_not_run(mirror, tmp_path):
    model = write_tiny_model(tmp_path / "model", "llama")
    (model / "own.py").write_text("from .parent import Parent\nclass Own(Parent): pass")
    trace = tmp_path / "ran"
    (model / "parent.py").write_text(
        f"open({str(trace)!r}, 'w').close()\nfrom transformers import PreTrainedTokenizerFast as Parent"
    )
    config = json.loads((model / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    mirror.publish(POLICY, model)
    succeed(mirror, "-m", "hybrid_grpo", "convert", POLICY, tmp_path / "copy")
    assert files_of(tmp_path / "copy").keys() == files_of(model).keys() and not trace.exists()
    assert succeed(mirror, "-c", OPEN, HF_HUB_OFFLINE="1").stdout.split() == ["Own"]


def test_a_plan_fetches_named_chat_templates_where_files_are_listed_and_no_weights(mirror, tmp_path):
    model = write_tiny_model(tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tools")
    mirror.publish(POLICY, model)
    mirror.listings = ("revision",)
    succeed(mirror, "-m", "hybrid_grpo", "plan", "--model", POLICY, "--gpus", 1, "--max_completion_length", 8)
    assert {name for _, name in mirror.downloads} == files_of(model).keys() - {"model.safetensors"}


def test_convert_takes_an_adapter_from_the_hub(mirror, tmp_path):
    adapter = Path(__file__).parents[1] / "checkpoint/format_1/lora/checkpoint-1"
    mirror.publish(POLICY, adapter)
    succeed(mirror, "-m", "hybrid_grpo", "convert", POLICY, tmp_path / "copy")
    assert files_of(tmp_path / "copy").keys() == files_of(adapter).keys() - {"hybrid_grpo.json"}


def test_a_file_that_fails_is_named(mirror, tmp_path):
    mirror.publish(POLICY, write_sharded_model(tmp_path / "model"))
    shard = max(path.name for path in (tmp_path / "model").glob("model-*"))
    mirror.statuses = {"generation_config.json": 400, shard: 400}
    failed = mirror.python("-m", "hybrid_grpo", "convert", POLICY, tmp_path / "copy")
    assert failed.returncode == 2 and "Traceback" not in failed.stderr, failed.stderr
    assert f"generation_config.json of {POLICY} can't be fetched" in failed.stderr
    assert shard in failed.stderr.splitlines()[-1]


def test_score_fetches_the_tokenizer(mirror, tmp_path):
    mirror.publish(POLICY, write_tiny_model(tmp_path / "model"))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "1", "solution": "1"}) + "\n")
    words = ["score", tmp_path / "rows.jsonl", "--reward_funcs", "accuracy", "--model", POLICY]
    succeed(mirror, "-m", "hybrid_grpo", *words)
    assert mirror.downloads == [(POLICY, "tokenizer.json")]
