"""Nothing that comes with a model runs unless it is asked for, and nobody is asked at a prompt."""

import ast
import json
import os
from pathlib import Path

import pytest
import torch

import hybrid_grpo
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.planning.reward_models import RewardModels
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager
from tests.rewards.batches import groups_of, totals
from tests.rewards.test_models import write_classifier
from tests.support import command
from tests.support.tiny import write_tiny_model

TOKENIZER = "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass"
CLASSIFIER = """
from transformers import AutoModel, Qwen2Config, Qwen2ForSequenceClassification, Qwen2Model
class OwnConfig(Qwen2Config):
    model_type = "own"
class Body(Qwen2Model):
    config_class = OwnConfig
AutoModel.register(OwnConfig, Body, exist_ok=True)
class Own(Qwen2ForSequenceClassification):
    config_class = OwnConfig
"""


def add_code(folder, module, code, json_file, **values):
    """Returns the file that running the code leaves."""
    trace = folder.parent / "ran"
    (folder / f"{module}.py").write_text(f"open({str(trace)!r}, 'w').close()\n{code}")
    (folder / json_file).write_text(json.dumps(json.loads((folder / json_file).read_text()) | values))
    return trace


def test_a_tokenizers_code_runs_only_when_trusted_and_reaches_the_checkpoint(tmp_path):
    model = write_tiny_model(tmp_path / "model", "llama")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "tokenization_own.Own"]}}
    trace = add_code(model, "tokenization_own", TOKENIZER, "tokenizer_config.json", **own)
    refused = command.hybrid_grpo(command.train_words(model, tmp_path))
    assert (refused.status, trace.exists()) == (2, False), refused.output
    assert "--trust_remote_code true" in refused.output and "[y/N]" not in refused.output
    run = command.train(model, tmp_path, trust_remote_code=True, max_steps=1)
    assert trace.exists() and (run / "checkpoint-1/tokenization_own.py").exists()


def test_a_reward_models_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: "y")
    folder = write_classifier(tmp_path / "model")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.Own"}
    trace = add_code(Path(folder), "own", CLASSIFIER, "config.json", model_type="own", auto_map=classes)
    for load in (
        lambda: RewardModels.sized([folder]),
        lambda: RewardManager(RewardSettings(reward_model=[folder]), RewardContext()),
    ):
        with pytest.raises(UserError, match="--trust_remote_code true"):
            load()
    assert not trace.exists()
    with RewardManager(
        RewardSettings(reward_model=[folder], trust_remote_code=True), RewardContext()
    ) as reward_manager:
        scores = totals(reward_manager, groups_of("a", "b"))
    assert trace.exists() and len(set(scores)) == 2


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_weights_are_refused_or_read_as_plain_tensors(tmp_path):
    model, classifier = write_tiny_model(tmp_path / "model"), Path(write_classifier(tmp_path / "classifier"))
    for folder in (model, classifier):
        (folder / "model.safetensors").unlink()
        torch.save({"weight": MakesAFolder(tmp_path / "ran")}, folder / "pytorch_model.bin")
    refused = command.hybrid_grpo(command.train_words(model, tmp_path))
    assert refused.status == 2 and "safetensors" in refused.output, refused.output
    settings = RewardSettings(reward_model=[str(classifier)])
    with pytest.raises(UserError, match="failed to load"), RewardManager(settings, RewardContext()) as reward_manager:
        reward_manager.score(groups_of("a", "b"))
    assert not (tmp_path / "ran").exists()


def test_every_loader_in_the_source_is_told_what_it_may_run():
    """Left out, `trust_remote_code` means a question on the terminal."""
    loaders = []
    for path in Path(hybrid_grpo.__file__).parent.rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            name, given = ast.unparse(call.func), {each.arg: ast.unparse(each.value) for each in call.keywords}
            place = f"{path}:{call.lineno}"
            assert given.get("trust_remote_code") != "True" and given.get("weights_only") != "False", place
            if name == "torch.load" or ("Auto" in name and name.endswith(".from_pretrained")):
                assert given.keys() & {"trust_remote_code", "weights_only"}, place
                loaders.append(place)
    assert len(loaders) >= 5
