import time
from dataclasses import replace

import pytest

from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Prompt
from hybrid_grpo.rollout.generate import assign_to_replicas, sample_groups
from hybrid_grpo.rollout.stats import RolloutStats, rollout_metrics
from tests.rollout.harness import OPTIONS, PROMPTS, build, error_of, load, needs_vllm
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCAB, tiny_tokenizer, write_tiny_model

STEP = [(10 + row, Prompt("data", row, (), {}, "", PROMPTS[row % 2 + 1])) for row in range(3)]
MANY = list(enumerate(prompt for _, prompt in STEP * 2))
LEAD_BYTES = (127, 128)  # each starts a character of two bytes
BLOCKS, TOKEN_BYTES = 14, 2 * 3 * 4 * 32 * 4  # a KV cache for 8 short completions; keys and values of the model below
END = VOCAB - 1  # also the pad token


def sample(world, engine, folder, tp_size):
    sampler = build(world, engine, folder, tp_size)
    load(world, sampler, folder, version=5)

    def groups(prompts, seed=1, options=OPTIONS, **more):
        return sample_groups(
            sampler, prompts, num_generations=4, options=options, seed=seed, tokenizer=tiny_tokenizer(), **more
        )

    def refuse(group):
        raise UserError("no")

    def dawdle(group):
        """The first replica stays on its first group until the other has sampled all that it can."""
        if sampler.replica.index:
            store.add("sampled", 1)
        while sampler.replica.count > 1 and not sampler.replica.index and store.add("sampled", 0) < len(MANY) - 1:
            time.sleep(0.05)

    # The ranks of a replica stay in step after the leader's error, or all that follows would hang.
    assert error_of(lambda: groups(STEP, on_group=refuse)) == (
        "UserError: no" if sampler.replica.is_leader else "no error"
    )

    seen = {"step": groups(STEP), "one prompt": groups(STEP[:1]), "other seed": groups(STEP, seed=2)}
    seen["long"] = groups(
        list(enumerate([STEP[0][1]] * 8)),
        options=replace(OPTIONS, max_tokens=50, temperature=2.0, stop_ids=(*LEAD_BYTES, END)),
    )
    store = world.control.get_group_store()
    sampler.replica = replace(sampler.replica, capacity=4, store=store)
    seen["claimed"] = groups(MANY, options=replace(OPTIONS, max_tokens=2, stop_ids=()), on_group=dawdle)
    sampler.close()
    return seen


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", vocab_size=VOCAB + 40)


@pytest.fixture(scope="module")
def single(folder):
    return run_ranks(1, sample, "transformers", folder, 1)[0]


def tokens(groups):
    return [(group.id, [completion.ids for completion in group.completions]) for group in groups]


def completions(groups):
    return [completion for group in groups for completion in group.completions]


def test_groups_keep_their_ids_prompts_and_policy_version(single):
    assert [(group.id, group.prompt, len(group.completions)) for group in single["step"]] == [(*p, 4) for p in STEP]
    assert {completion.policy_version for completion in completions(single["step"])} == {5}


def test_the_seed_the_group_and_the_index_each_change_a_completion(single):
    assert STEP[0][1].ids == STEP[2][1].ids
    assert len({completion.ids for completion in completions(single["step"] + single["other seed"])}) == 24
    assert tokens(single["one prompt"]) == tokens(single["step"][:1])


@pytest.mark.parametrize(
    ("engine", "tp_size", "shares"),
    [
        ("transformers", 1, [1, 2]),
        pytest.param("vllm", 1, [1, 2], marks=needs_vllm),
        pytest.param("vllm", 2, [1, 0, 2, 0], marks=needs_vllm),
    ],
)
def test_leaders_share_the_groups_and_the_layout_changes_no_token(single, folder, engine, tp_size, shares):
    ranks = run_ranks(len(shares), sample, engine, folder, tp_size)
    assert [len(seen["step"]) for seen in ranks] == shares
    assert [len(seen["claimed"]) for seen in ranks if seen["step"]] == [1, 5]
    for name, groups in single.items():  # with one prompt, a replica is idle
        assert sorted(tokens(group for seen in ranks for group in seen[name])) == tokens(groups)


def test_text_survives_unknown_ids_and_cut_characters_and_the_ids_stay_as_sampled(single):
    tokenizer, found = tiny_tokenizer(), completions(single["long"])
    for completion in found:
        assert completion.text == tokenizer.decode(
            [token for token in completion.ids if token <= 256]
        )  # 256 marks no turn
    assert any(max(completion.ids) >= VOCAB for completion in found)
    assert any(completion.ids[-1] == END == tokenizer.pad_token_id for completion in found)
    assert any(completion.ids[-1] in LEAD_BYTES and completion.text.endswith("\ufffd") for completion in found)


def test_prompts_are_dealt_out_evenly_in_number_and_in_length():
    lengths = [1000 // (1 + place // 4) for place in range(66)]
    shares = assign_to_replicas(lengths, 4)
    assert sorted(place for share in shares for place in share) == list(range(66))
    assert sorted(map(len, shares)) == [16, 16, 17, 17]
    assert max(sum(lengths[place] for place in share) for share in shares) < 1.02 * sum(lengths) / 4


def test_idle_time_is_the_mean_wait_for_the_slowest_replica_and_for_tools():
    call = [RolloutStats(10, waited=1, preemptions=2), RolloutStats(), RolloutStats(6), RolloutStats()]
    assert rollout_metrics([call, call]) == {
        "rollout/idle_time": 2 * (1 + 4) / 2,
        "rollout/decode_steps": 0,
        "rollout/preemptions": 4,
    }


def count_work(world, folder):
    """The tokens that vLLM's model computes, and the preemptions, with room in the cache and without."""
    sampler = build(world, "vllm", folder, kv_cache_bytes=BLOCKS * 16 * TOKEN_BYTES)
    load(world, sampler, folder)
    (runner,) = sampler._engine.collective_rpc(lambda worker: worker.model_runner)
    tokens, found = [], []
    runner.get_model().model.embed_tokens.register_forward_hook(lambda _, ids, out: tokens.append(len(out)))
    for length in (1, 40):
        options, stats = replace(OPTIONS, max_tokens=length, stop_ids=()), RolloutStats()
        sample_groups(
            sampler, STEP[1:2], num_generations=8, options=options, seed=1, tokenizer=tiny_tokenizer(), stats=stats
        )
        found.append((sum(tokens), stats.preemptions))
    sampler.close()
    return found


@needs_vllm
def test_vllm_computes_a_groups_prompt_once_and_its_preemptions_are_counted(folder):
    (computed, roomy), (_, cramped) = run_ranks(1, count_work, folder)[0]
    assert len(STEP[1][1].ids) == 41
    assert computed == 32 + 8 * 9  # the prefix cache shares whole blocks of 16 tokens
    assert roomy == 0 < cramped
