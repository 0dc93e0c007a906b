"""Ways in which other RL trainers have gone wrong, where no test of a single part covers the case."""

import json
import string
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.manager import RewardManager
from tests.checkpoint.test_resume import ADAM, AUTO, results, tensors
from tests.e2e.test_colocation import roll_out, start, words_for
from tests.rewards.batches import groups_of, totals
from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.ranks import run_ranks
from tests.support.replay import assert_replays
from tests.support.samples import sample
from tests.support.tiny import tiny_config, tiny_tokenizer, write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def rows_in(folder, *prompts):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def logprobs_of_token_0(world, words):
    colocation = start(world, words)
    policy = colocation.policy
    batch = policy.with_ref_logprobs(policy.with_old_logprobs([sample(0, [5, 6], [0], 1.0, logprobs=[0.0])]))
    gap = policy.train_step(batch, 0.0).metrics["rollout/logprob_gap"]
    return [*batch[0].old_logprobs, *batch[0].ref_logprobs, -gap]


def test_the_old_policy_the_reference_and_the_policy_all_apply_the_temperature(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=1, rms_norm_eps=1e-12))
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.fill_("norm" in name or "embed" in name)
    model.lm_head.weight[:, 0] = torch.tensor([2, 1, 0, -1] + [-100] * (len(model.lm_head.weight) - 4))
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (found,) = run_ranks(1, logprobs_of_token_0, train_words(tmp_path / "model", tmp_path, temperature=0.5))
    assert found == pytest.approx([-0.1451] * 3, abs=1e-4)


def sync_100_times(world, words):
    colocation = start(world, words)
    for _ in range(100):
        for factor in colocation.train_engine.adapters.tensors.values():
            factor.data.normal_()
        colocation.policy.version += 1
        with colocation.sampling():
            pass
    sampler, logprobs = roll_out(colocation)
    for factor in colocation.train_engine.adapters.tensors.values():
        factor.data.zero_()
    colocation.policy.version += 1
    bases = [
        {name: each.tensors[name].clone() for name in sampler.weights.tensors}
        for each in (sampler.weights, colocation.policy.model.weights)
    ]
    is_adapted = logprobs != roll_out(colocation)[1]
    colocation.close()
    return bases, is_adapted


def test_a_bf16_base_keeps_every_bit_through_100_syncs_of_its_adapters(model, tmp_path):
    flags = layout(1, vllm_tp=1, tuner_type="lora", torch_dtype="bfloat16")
    ranks, words = words_for(model, tmp_path, flags)
    ((bases, is_adapted),) = run_ranks(ranks, sync_100_times, words)
    stored = {name: tensor.bfloat16() for name, tensor in load_file(model / "model.safetensors").items()}
    stacks = {"self_attn.qkv_proj": "self_attn.q_proj self_attn.k_proj self_attn.v_proj"}
    stacks |= {"mlp.gate_up_proj": "mlp.gate_proj mlp.up_proj", "self_attn.o_proj": "", "mlp.down_proj": ""}
    for base, (stack, parts) in product(bases, stacks.items()):
        expected = torch.cat([stored[f"model.layers.0.{part}.weight"] for part in parts.split() or [stack]])
        assert torch.equal(base[f"model.layers.0.{stack}.weight"], expected)
    assert is_adapted


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_rollout_straight_after_an_evaluation_and_a_deep_sleep_has_the_current_weights(model, tmp_path, tuner):
    flags = layout(2, tp=2, vllm_tp=1, sleep_level=2, tuner_type=tuner, max_steps=2)
    run = train(model, tmp_path, val_dataset=rows_in(tmp_path, "Held out"), eval_steps=1, eval_on_start=True, **flags)
    assert [line["step"] for line in read_lines(run / "logging.jsonl") if "eval_reward" in line] == [0, 1, 2]
    assert_replays(run)


def test_one_prompt_trains_on_two_replicas_on_the_ids_that_were_sampled_though_pairs_of_them_are_tokens(tmp_path):
    model, tokenizer = write_tiny_model(tmp_path / "model", num_hidden_layers=1), tiny_tokenizer()
    pairs = set(map("".join, product(string.ascii_uppercase + string.digits + "!#$%&()*+,-./:;=?@", repeat=2)))
    tokenizer.add_tokens(sorted(pairs))
    tokenizer.save_pretrained(model)
    run = train(model, tmp_path, ranks=2, dataset=rows_in(tmp_path, "alone"), max_steps=None, num_train_epochs=1)
    rows = read_lines(run / "completions.jsonl")
    assert len({tuple(row["completion_ids"]) for row in rows}) == len(rows) == 12
    assert any(pair in row["completion"] for row in rows for pair in pairs)
    assert_replays(run)


def test_two_jobs_share_a_node_and_one_resumes_twice_in_a_row_at_the_edges_of_epochs(model, tmp_path):
    flags = ADAM | {"dataset": rows_in(tmp_path, "One", "Two", "Three"), "ranks": 2}  # a step is an epoch

    def in_pieces():
        return [train(model, tmp_path / "pieces", **flags | AUTO, max_steps=steps) for steps in (1, 2, 3)][-1]

    with ThreadPoolExecutor() as pool:
        jobs = pool.submit(train, model, tmp_path / "whole", **flags), pool.submit(in_pieces)
    whole, pieces = (job.result() for job in jobs)
    assert read_lines(pieces / "completions.jsonl") == read_lines(whole / "completions.jsonl")
    assert results(pieces) == results(whole) and results(whole)[-1]["kl"] > 0
    torch.testing.assert_close(tensors(pieces / "checkpoint-3"), tensors(whole / "checkpoint-3"), atol=0, rtol=0)


def test_a_limit_of_one_checkpoint_spares_the_older_one_until_a_whole_new_one_is_there(model, tmp_path):
    run = train(model, tmp_path, max_steps=2)
    (run / "checkpoint-2/model.safetensors").unlink()
    flags = AUTO | {"save_total_limit": 1, "max_steps": 2}
    (plugin := tmp_path / "broken.py").write_text("def checksum(completions): raise ValueError")
    failed = hybrid_grpo(train_words(model, tmp_path, **flags, external_plugins=plugin))
    assert failed.status == 2 and "checkpoint-2/model.safetensors is missing" in failed.output, failed.output
    assert (run / "checkpoint-1/model.safetensors").exists()
    train(model, tmp_path, **flags)
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-2"]


def test_a_bare_gold_matches_its_own_boxed_form_even_off_the_main_thread():
    """Shapes of answer that math-verify reads only inside a box or dollars. Its own time limit needs signals."""
    golds = [12, r"\left( 5, \frac{\pi}{3} \right)", "a - b", r"\text{Maria}", r"7\sqrt{5}", "4 - 3i", r"45^\circ"]
    golds += [r"\pi", r"(-\infty, 2]", r"\begin{pmatrix} 1 \\ -2 \end{pmatrix}", "y = 3x + 1", "132_5", r"\$12.50"]
    groups = [
        group for gold in golds for group in groups_of(rf"So it is \boxed{{{gold}}}.", r"\boxed{999}", answer=gold)
    ]
    with (
        RewardManager(RewardSettings(reward_funcs=("accuracy",), reward_workers=1)) as reward_manager,
        ThreadPoolExecutor() as pool,
    ):
        assert pool.submit(totals, reward_manager, groups).result() == [1.0, 0.0] * len(golds)
