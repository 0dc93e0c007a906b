"""Pushing a trained model to a hub on loopback."""

import shlex

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import filter_repo_objects

from hybrid_grpo.hub import copy_model
from tests.support.command import run_here, train_words
from tests.support.hub_uploads import TOKEN, serving_hub, using_hub
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model


def command(url, token, words):
    with using_hub(url, token):
        return run_here(words, {})


def test_a_run_checks_its_token_first_and_pushes_the_model_alone(tmp_path):
    model, run = write_tiny_model(tmp_path / "model", num_hidden_layers=1), tmp_path / "run"
    flags = {"max_steps": 1, "push_to_hub": True, "hub_private_repo": True, "resume_from_checkpoint": "auto"}
    words = train_words(model, tmp_path, **flags)
    with serving_hub() as hub:
        for token, phrase in (("", "hf auth login"), ("hf_wrong", "can't be created")):
            refused = in_fresh_process(command, hub.url, token, words)
            assert (refused.status, phrase in refused.output) == (2, True), refused.output
            assert not (run / "args.json").exists()

        hub.commit_status = 403
        failed = in_fresh_process(command, hub.url, TOKEN, words)
        assert (failed.status, hub.commits, "Traceback" in failed.output) == (2, [], False), failed.output

        hub.commit_status = 200
        again = in_fresh_process(command, hub.url, TOKEN, words)
        assert (again.status, "nothing is left to train" in again.output) == (0, True), again.output

    [(repository, files)], checkpoint = hub.commits, run / "checkpoint-1"
    assert (repository, hub.visibility) == ("user/run", {"user/run": "private"})
    card = files.pop("README.md").decode()
    assert "grpo" in ModelCard(card).data.tags and str(tmp_path) not in card
    assert files.keys() == {path.name for path in model.iterdir()}
    assert all(content == (checkpoint / name).read_bytes() for name, content in files.items())

    advice = shlex.split(failed.output.partition("To try again: ")[2].splitlines()[0])
    everything = [str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*")]
    assert any(name.startswith("training_state/") for name in everything)
    assert set(filter_repo_objects(everything, allow_patterns=advice[6::2])) == files.keys()


@pytest.mark.parametrize("earlier", ["model.safetensors", "model-00001-of-00009.safetensors"])
def test_a_copied_model_replaces_the_weights_that_were_there(tmp_path, earlier):
    checkpoint, folder = tmp_path / "checkpoint", tmp_path / "final"
    for path in (checkpoint / "model-00001-of-00002.safetensors", folder / earlier, folder / "notes.txt"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("x")
    copy_model(checkpoint, checkpoint)
    copy_model(checkpoint, folder)
    assert {path.name for path in folder.iterdir()} == {"model-00001-of-00002.safetensors", "notes.txt"}
