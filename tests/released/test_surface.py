"""What has been released keeps working. Add to the recorded files when the surface grows; never change a line."""

import json
from pathlib import Path

import pytest

from tests.released import surface
from tests.support.ranks import in_fresh_process


def recorded(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())


def test_every_flag_keeps_its_spellings_and_its_default():
    assert surface.flags() == recorded("flags")


def test_the_servers_routes_and_messages_are_those_of_the_release():
    assert in_fresh_process(surface.messages) == recorded("messages")


@pytest.mark.parametrize("use_vllm", [False, True], ids=["transformers", "vllm"])
def test_a_seed_gives_the_prompts_and_completions_of_the_release(tmp_path, use_vllm):
    assert surface.completions(tmp_path, use_vllm) == recorded("completions")


def test_scripts_can_still_import_user_error():
    from hybrid_grpo import GRPOConfig
    from hybrid_grpo.runtime.errors import UserError

    with pytest.raises(UserError):
        GRPOConfig(no_such_argument=1)
