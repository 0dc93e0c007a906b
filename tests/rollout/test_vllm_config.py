"""vLLM reads a model's folder as transformers does."""

from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import build, largest_error, load, needs_vllm, reference_model, requests
from tests.support.ranks import run_ranks
from tests.support.tiny import write_tiny_model


def sample(world, model):
    sampler = build(world, "vllm", model)
    load(world, sampler, model)
    return complete(sampler, requests())


@needs_vllm
def test_a_window_that_transformers_ignores_and_mistrals_own_files_change_nothing(tmp_path):
    model = write_tiny_model(tmp_path, "llama", sliding_window=4)
    reference = reference_model(model)
    (model / "params.json").write_text("{}")
    (model / "consolidated.safetensors").touch()
    (responses,) = run_ranks(1, sample, model)
    assert largest_error(reference, requests(), responses) < 1e-4
