"""A mixture of experts on the GPU's code path: one copy of its weights, and the host's work in an expert layer."""

from types import SimpleNamespace

import pytest
import torch

from tests.simulated_gpu.runs import train
from tests.simulated_gpu.test_training import GRAPHS, LORA, TP_2, VLLM_TP_2, assert_matches_transformers
from tests.support.command import read_lines
from tests.support.simulated_gpu.launch import run_on_ranks
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.simulated_gpu


def test_lora_at_tp_2_and_ep_2_shares_the_experts_with_vllms_cuda_graphs(tmp_path):
    """With more ranks than KV heads, like Qwen3-235B-A22B. Tokens take every expert, so rounding changes no route."""
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 4}
    write_tiny_model(tmp_path / "model", "qwen3_moe", **sizes)
    outcome, counters = train(tmp_path, expert_model_parallel_size=2, **LORA, **TP_2, **VLLM_TP_2, **GRAPHS)
    first, second = (line["sync/bytes"] for line in read_lines(tmp_path / "run/logging.jsonl"))
    assert "one copy, shared" in outcome.output and first == second  # no frozen base in the first sync
    assert_matches_transformers(tmp_path / "run")
    for rank in counters:
        assert rank["graphs"]["replayed"] and rank["kernels"]["triton::fused_moe_kernel"]


def costs_of_a_layer(world, folder):
    """Return the host syncs, the collectives and our kernels in an expert layer's forward and backward pass."""
    from hybrid_grpo.models.source import ModelSource
    from hybrid_grpo.parallel.model.build import PackedGPT
    from tests.parallel.test_float32_sums import start_grid
    from tests.support.simulated_gpu.state import state

    model = PackedGPT(ModelSource.open(str(folder)), start_grid(world, ep=world.size), torch.bfloat16, recompute=False)
    layer = model.decoder.layers[-1].mlp
    for parameter in layer.parameters():
        parameter.detach().normal_(0, 0.1)
    hidden = torch.randn(5, 1, model.config.hidden_size, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    for counter in (state.syncs, state.collectives, state.kernels):
        counter.clear()
    output, _ = layer(hidden, packed_seq_params=SimpleNamespace(routes=None))
    torch.autograd.grad(output, [hidden, *layer.experts.parameters(), layer.router.weight], hidden)
    ours = sum(count for name, count in state.kernels.items() if name.startswith("triton::"))
    return state.syncs.total(), state.collectives.total(), ours


@pytest.mark.parametrize(
    ("family", "ep", "costs"),
    [("qwen3_moe", 1, (0, 0, 8)), ("qwen3_moe", 2, (1, 7, 12)), ("glm4_moe", 2, (1, 7, 12))],
)
def test_an_expert_layers_only_host_sync_reads_the_all_to_alls_sizes(tmp_path, family, ep, costs):
    """The all-to-alls carry the counts, and in each direction the rows, their weights and the results."""
    write_tiny_model(tmp_path, family)
    assert run_on_ranks(ep, costs_of_a_layer, tmp_path) == [costs] * ep
