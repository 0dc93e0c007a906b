"""With --router_replay, every token is trained on the experts that sampled it."""

import json

import numpy as np
import pytest
import torch

from hybrid_grpo.checkpoint.format import decode_batch
from hybrid_grpo.models.mlps import Experts
from hybrid_grpo.parallel.packing import pack
from hybrid_grpo.parallel.router_replay import OWN_CHOICE, packed_routes, with_routes
from hybrid_grpo.records import Completion, Prompt, Sample, Score, SFTExample, merge_routes
from tests.e2e.test_partial_rollouts import PARTIAL
from tests.multi_turn.test_training import EPISODES
from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.replay import assert_replays
from tests.support.route_spy import records, run_watched, sampled
from tests.support.sharding import make_spec
from tests.support.tiny import write_tiny_model

MANY_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 16}


def watch(model, folder, name, ranks, **flags):
    (spied := folder / name).mkdir()
    words = [str(word) for word in train_words(model, folder, router_replay=True, **flags)]
    outcome = in_fresh_process(run_watched, words, {"NPROC_PER_NODE": str(ranks)}, spied)
    assert outcome.status == 0, outcome.output
    return spied


def assert_replayed(spied, by_vllm, completions):
    for kind in ("forward", "backward"):  # the second is the recomputation
        seen = records(spied, kind)
        assert [token for token, used, _ in seen if used not in by_vllm[token]] == []
        assert any(preferred not in by_vllm[token] for token, _, preferred in seen), "nothing needed replaying"
    texts = [tuple(row["prompt_ids"] + row["completion_ids"]) for row in completions]
    assert {(layer, text[:end]) for layer in range(3) for text in texts for end in range(1, len(text))} == {
        token for token, _, _ in seen
    }


def test_in_bfloat16_the_trainers_experts_are_the_samplers_for_every_token_even_after_a_resume(tmp_path):
    """One generation feeds all the steps, so the old policy has a pass, and a batch waits in the checkpoint."""
    model = write_tiny_model(tmp_path / "model", "qwen3_moe", **MANY_EXPERTS)
    flags = {"torch_dtype": "bfloat16", "steps_per_generation": 2, "global_batch_size": 8, "max_steps": 1}
    split = layout(4, tp=2, pp=2, vllm_tp=2, expert_model_parallel_size=2)
    first = watch(model, tmp_path, "first", **split, **flags)
    by_vllm, completions = sampled(first), read_lines(tmp_path / "run/completions.jsonl")
    assert_replayed(first, by_vllm, completions)
    assert {used == preferred for _, used, preferred in records(first, "reference")} == {True}
    starts = sum(layer == 0 and len(text) == 1 for (layer, text), _ in records(first, "vllm"))
    assert starts < 16 * 2, "on both ranks of a sampler, the prefix cache served no prompt"

    resumed = flags | {"max_steps": 2, "resume_from_checkpoint": "auto"}
    second = watch(model, tmp_path, "second", **layout(2, vllm_tp=1, context_parallel_size=2), **resumed)
    assert not sampled(second)
    assert_replayed(second, by_vllm, read_lines(tmp_path / "run/completions.jsonl")[len(completions) :])


def test_episodes_from_a_server_keep_their_routes_and_train_as_plain_transformers_would(tmp_path):
    """In float32 the routes are transformers' own, so one that is out of place shows in the update."""
    model = write_tiny_model(tmp_path / "model", "qwen3_moe")
    flags = {"vllm_device": "cpu", "router_replay": True, "max_steps": 1, "num_iterations": 2}
    run = train(model, tmp_path, **EPISODES | flags)
    assert_replays(run)
    (batch,) = json.loads((run / "checkpoint-1/training_state/run.json").read_text())["progress"]["batches"]["pending"]
    samples = decode_batch(batch).samples
    assert any(not all(each.loss_mask) for each in samples)
    assert all(len(each.completion.routes) == (len(each.prompt_ids + each.ids) - 1) * 3 * 2 for each in samples)


def test_every_token_of_a_paused_completion_is_trained_on_the_samplers_experts(tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen3_moe", **MANY_EXPERTS)
    flags = PARTIAL | {"max_steps": 2, "global_batch_size": 8, "learning_rate": 1}
    spied = watch(model, tmp_path, "spied", **layout(1, vllm_tp=1), **flags)
    by_vllm, completions = sampled(spied), read_lines(tmp_path / "run/completions.jsonl")
    assert any("policy_versions" in row for row in completions)
    assert_replayed(spied, by_vllm, completions)


def sample(prompt, ids, routes):
    completion = Completion(ids, (0.0,) * len(ids), "stop", "", 0, routes=routes.tobytes())
    return Sample(0, Prompt("data", 0, (), {}, "", prompt), completion, Score({}, 0.0), 1.0)


@pytest.mark.parametrize(("experts", "dtype"), [(256, np.uint8), (300, np.uint16)])
@pytest.mark.parametrize(
    ("differs_at", "prompt_tokens"), [([], 40), ([37], 37 + 3 * 3), ([0], 3 * 40), ([5, 39], 3 * 39 + 3)]
)
def test_a_prompt_is_shared_only_as_far_as_its_routes_are(experts, dtype, differs_at, prompt_tokens):
    spec = make_spec(2, 8, 8, 1, 1, 8, 99, False, Experts(experts, 3, 8))
    routes = np.random.default_rng(0).integers(experts, size=(3, 43, 2, 3)).astype(dtype)
    routes[:, :40] = routes[0, :40]
    routes[1, differs_at, 1, 2] ^= 1
    samples = [sample(tuple(range(40)), (50 + index,) * 4, own) for index, own in enumerate(routes)]
    examples = with_routes([*samples, SFTExample((1, 2), (3, 4), (True, True))])
    row = pack(examples, 1, torch.device("cpu"))
    assert row.length == prompt_tokens + 3 * 3 + 3
    assert row.targets.tolist() == [50] * 4 + [51] * 4 + [52] * 4 + [3, 4]
    found = packed_routes(row, spec)
    assert (found[-3:] == OWN_CHOICE).all()
    for own, predictors in zip(routes, row.predictors.split(4), strict=False):
        # Back from a completion's last token, each earlier position is the nearest one in the row.
        seen = {int(row.positions[at]): found[at].tolist() for at in range(predictors[-1] + 1)}
        assert [seen[position] for position in range(43)] == own.tolist()


def test_an_episodes_earlier_turns_keep_the_routes_that_sampled_them():
    assert merge_routes(b"aabbcc", b"AABBCCDDEE", range(5), kept=2) == b"aabbCCDDEE"


@pytest.mark.parametrize(
    ("family", "use_vllm", "message"), [("qwen3", True, "this model has none"), ("qwen3_moe", False, "--use_vllm true")]
)
def test_a_run_that_can_have_no_routes_is_refused(tmp_path, family, use_vllm, message):
    flags = {"router_replay": True, "use_vllm": use_vllm}
    outcome = hybrid_grpo(train_words(write_tiny_model(tmp_path / "model", family), tmp_path, **flags))
    assert outcome.status and message in outcome.output and "Traceback" not in outcome.output
