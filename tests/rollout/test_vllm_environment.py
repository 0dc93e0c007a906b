import os

import pytest

from hybrid_grpo.rollout.cpu_plugin import SWITCH, register
from hybrid_grpo.rollout.vllm import setup


@pytest.fixture
def prepare(monkeypatch):
    def prepare(gpus, **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(setup, "gpu_count", lambda: gpus)
        setup.prepare_environment()
        return variables

    return prepare


def test_the_plugin_is_inert_in_other_programs(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    assert register() is None


def test_the_plugin_is_on_without_a_gpu(prepare):
    prepare(0)
    assert register().endswith("PlainCpuPlatform")


def test_the_plugin_is_inert_on_a_gpu_even_if_its_switch_was_inherited(prepare):
    prepare(1, **{SWITCH: "1"})
    assert register() is None


def test_the_users_log_level_wins_but_usage_statistics_stay_off(prepare):
    assert prepare(1)["VLLM_LOGGING_LEVEL"] == "WARNING"
    variables = prepare(1, VLLM_LOGGING_LEVEL="DEBUG", VLLM_NO_USAGE_STATS="0")
    assert (variables["VLLM_LOGGING_LEVEL"], variables["VLLM_NO_USAGE_STATS"]) == ("DEBUG", "1")


def test_hidden_gpus_are_spelled_so_that_vllm_does_not_wait_for_one(prepare):
    assert prepare(0, CUDA_VISIBLE_DEVICES="")["CUDA_VISIBLE_DEVICES"] == "-1"
    assert "CUDA_VISIBLE_DEVICES" not in prepare(0)
