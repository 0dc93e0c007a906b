"""What a pipeline's stages wait for."""

import re

from tests.support.command import REWARDS, layout, train
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

# Each rank notes its sends of gradients, the starts of its DP reductions, and any exchange of shapes or device sync.
NOTES = """
import os
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from megatron.core.pipeline_parallel import p2p_communication
from hybrid_grpo.parallel import cpu_shim

def note(owner, name, letter):
    original = getattr(owner, name)
    def noted(*args, **kwargs):
        with open(f"{os.path.dirname(__file__)}/rank-{os.environ['RANK']}", "a") as file:
            file.write(letter)
        return original(*args, **kwargs)
    setattr(owner, name, noted)

if "RANK" in os.environ:
    cpu_shim.install()
    note(p2p_communication.P2PCommunicator, "send_backward", "s")
    note(_ParamAndGradBucketGroup, "start_grad_sync", "r")
    note(_ParamAndGradBucketGroup, "reset", "|")
    note(p2p_communication.P2PCommunicator, "_communicate_shapes", "!")
    note(p2p_communication.torch.cuda, "synchronize", "!")
"""


def test_the_last_stage_sends_before_it_reduces_and_no_stage_waits_for_its_device(tmp_path):
    model = write_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    (notes := tmp_path / "notes.py").write_text(NOTES)
    flags = layout(4, pp=2, external_plugins=[REWARDS, notes], offload_optimizer=True, max_steps=2)
    assert_replays(train(model, tmp_path, **flags))
    first_stage, last_stage = ((tmp_path / f"rank-{rank}").read_text() for rank in (0, 3))
    assert "!" not in first_stage + last_stage
    assert re.fullmatch(r"(\|+sr+){2}", last_stage), last_stage
