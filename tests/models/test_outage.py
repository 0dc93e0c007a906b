"""A hub that is down ends a start with 75, which is requeued. A wrong name still ends it with 2."""

import os
import time

import pytest

from hybrid_grpo.errors import UserError, exit_status
from tests.support.command import run_here, train_words
from tests.support.hub_mirror import hub_mirror
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model

POLICY = "tests/policy"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def mirror(model, tmp_path):
    with hub_mirror(tmp_path / "hub") as mirror:
        mirror.publish(POLICY, model)
        yield mirror


def with_hub(url, home, function, *args):
    """Points the hub's clients, which have been imported already, at the mirror. Their retries don't wait."""
    import datasets
    from huggingface_hub import constants, hf_api
    from huggingface_hub.utils import _http

    os.environ["no_proxy"] = "*"
    constants.ENDPOINT = datasets.config.HF_ENDPOINT = hf_api.api.endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE = datasets.config.HF_DATASETS_CACHE = str(home)
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = False
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    _http.time = type("Time", (), {**vars(time), "sleep": lambda seconds: None})
    return function(*args)


def start(mirror, folder, name, **flags):
    words = train_words(name, folder, max_steps=1, **flags)
    return in_fresh_process(with_hub, mirror.url, mirror.home, run_here, words, {})


@pytest.mark.parametrize("flag", ["model", "ref_model", "reward_model", "dataset"])
def test_a_hub_that_is_down_is_told_from_a_wrong_name(mirror, model, tmp_path, flag):
    for mirror.outage, status in [(503, 75), (None, 2)]:
        outcome = start(mirror, tmp_path, model, **{flag: "tests/other"})
        assert outcome.status == status and "Traceback" not in outcome.output, outcome.output
        assert f"error: --{flag}" in outcome.output


def test_a_file_that_the_hub_fails_on_is_not_taken_to_be_missing(mirror, tmp_path):
    for name in ("generation_config.json", "model.safetensors"):
        mirror.statuses = {name: 429}
        outcome = start(mirror, tmp_path, POLICY)
        assert outcome.status == 75 and name in outcome.output.splitlines()[-1], outcome.output
    mirror.statuses = {}
    assert start(mirror, tmp_path, POLICY).status == 0
    mirror.outage = 503  # the cache is enough now
    assert start(mirror, tmp_path, POLICY, output_dir=tmp_path / "again").status == 0


def train_in_a_script(folder):
    from hybrid_grpo import GRPOConfig, GRPOTrainer

    with pytest.raises(UserError) as raised:
        GRPOTrainer(POLICY, "accuracy", GRPOConfig(str(folder / "run")), [{"prompt": "Hi", "solution": "1"}]).train()
    return exit_status(raised.value)


def test_a_script_gets_a_user_error_when_nothing_listens(tmp_path):
    with hub_mirror(tmp_path / "hub") as closed:
        pass
    assert in_fresh_process(with_hub, closed.url, closed.home, train_in_a_script, tmp_path) == 75
