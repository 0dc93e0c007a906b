from dataclasses import replace

import pytest

from hybrid_grpo.rollout.groups import sample_groups
from hybrid_grpo.runtime.records import Prompt
from tests.rollout.harness import OPTIONS, PROMPTS, build, load, needs_vllm
from tests.support.ranks import run_ranks
from tests.support.tiny import VOCAB, tiny_tokenizer, write_tiny_model

STEP = [(10 + row, Prompt("data", row, (), {}, "", PROMPTS[row % 2 + 1])) for row in range(3)]
LEAD_BYTES = (127, 128)  # each starts a character of two bytes
END = VOCAB - 1  # also the pad token


def sample(world, engine, folder, tp_size):
    sampler = build(world, engine, folder, tp_size)
    load(world, sampler, folder, version=5)

    def groups(prompts, seed=1, options=OPTIONS):
        return sample_groups(
            sampler, prompts, num_generations=4, options=options, seed=seed, tokenizer=tiny_tokenizer()
        )

    seen = {"step": groups(STEP), "one prompt": groups(STEP[:1]), "other seed": groups(STEP, seed=2)}
    seen["long"] = groups(
        list(enumerate([STEP[0][1]] * 8)),
        options=replace(OPTIONS, max_tokens=50, temperature=2.0, stop_ids=(*LEAD_BYTES, END)),
    )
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
    for name, groups in single.items():  # with one prompt, a replica is idle
        assert sorted(tokens(group for seen in ranks for group in seen[name])) == tokens(groups)


def test_text_survives_unknown_ids_and_cut_characters_and_the_ids_stay_as_sampled(single):
    tokenizer, found = tiny_tokenizer(), completions(single["long"])
    for completion in found:
        assert completion.text == tokenizer.decode([token for token in completion.ids if token < 256])
    assert any(max(completion.ids) >= VOCAB for completion in found)
    assert any(completion.ids[-1] == END == tokenizer.pad_token_id for completion in found)
    assert any(completion.ids[-1] in LEAD_BYTES and completion.text.endswith("\ufffd") for completion in found)
