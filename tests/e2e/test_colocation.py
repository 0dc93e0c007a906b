"""One copy of the weights where the layouts match, and taking turns where they don't."""

import os
from math import prod

import pytest
import torch
from safetensors.torch import load_file

from hybrid_grpo.cli.train import COMMAND
from hybrid_grpo.job import prepare
from tests.support.allocations import Allocations
from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.ranks import run_ranks
from tests.support.replay import assert_replays
from tests.support.samples import sample
from tests.support.tiny import write_tiny_model

BATCH = [sample(0, [5, 6, 7], [160, 9], 1.0), sample(0, [5, 6, 7], [159, 160], -1.0)]


def start(world, words):
    from hybrid_grpo.engines import ColocatedEngines

    job = prepare(COMMAND.parse(words[1:]).settings, world.size, world.size)
    return ColocatedEngines(world, job.settings, job.initial_weights)


def words_for(model, folder, flags):
    return flags.pop("ranks"), train_words(model, folder, **flags)


def vllm_parameters(sampler):
    (model,) = sampler._engine.collective_rpc(lambda worker: worker.get_model())
    return dict(model.named_parameters(remove_duplicate=False))


def roll_out(colocation):
    from hybrid_grpo.rollout.base import Request, SamplingOptions
    from hybrid_grpo.rollout.generate import complete

    with colocation.sampling() as sampler:
        (response,) = complete(sampler, [Request(0, (5, 6, 7), 0, SamplingOptions(2, 1.0, 1.0, 0, ()))])
    return sampler, response.logprobs


def strays_at_each_step(world, words):
    colocation, strays, logprobs = start(world, words), [], []
    for _ in range(3):
        sampler, sampled = roll_out(colocation)
        own = {(p.data_ptr(), p.nbytes) for p in colocation.policy.model.weights.tensors.values()}
        theirs = vllm_parameters(sampler)
        assert len(theirs) >= len(own)
        strays.append([name for name, p in theirs.items() if (p.data_ptr(), p.nbytes) not in own])
        logprobs.append(sampled)
        colocation.policy.train_step(BATCH, 0.1)
    colocation.close()
    return strays, logprobs


def peak_through_two_steps(world, words):
    from hybrid_grpo.trainer import train

    job = prepare(COMMAND.parse(words[1:]).settings, world.size, world.size)
    with Allocations() as live:
        train(world, job)
    return live.peak


def bytes_on_the_device(world, words):
    """Of the policy, its gradients and the reference: while sampling, and after an update."""

    def held():
        tensors = [t for model in models for p in model.parameters() for t in (p, getattr(p, "main_grad", p))]
        return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})

    colocation = start(world, words)
    with colocation.policy.reference() as reference:
        models = [colocation.policy.model, reference]
    colocation.policy.train_step(BATCH, 0.1)
    training = held()
    with colocation.sampling():
        sampling = held()
    shard = sum(tensor.nbytes for tensor in colocation.policy.model.weights.tensors.values())
    colocation.close()
    return round(sampling / shard), round(training / shard)


def gradients_beside_the_reference(world, words):
    """Their bytes after an update, and in the reference's pass for the next, with no sampling between the two."""
    policy = start(world, words).policy
    policy.train_step(BATCH, 0.1)
    storage = next(policy.model.parameters()).main_grad.untyped_storage()
    before = storage.nbytes()
    with policy.reference():
        return before, storage.nbytes()


def two_updates(world, words):
    policy = start(world, words).policy
    first = torch.cat([weight.detach().flatten() for weight in policy.model.parameters()]).float()
    norms = [policy.train_step(BATCH, 0.01).metrics["grad_norm"] for _ in range(2)]
    return norms, torch.cat([weight.detach().flatten() for weight in policy.model.parameters()]).float() - first


def cores_under_each_binding(world):
    from hybrid_grpo.parallel.optimizer import cores_for_rank

    counts = []
    for cores in (range(16), range(8 * world.rank, 8 * world.rank + 8), range(1)):
        os.sched_getaffinity = lambda pid, cores=cores: set(cores)
        counts.append(cores_for_rank(world))
    return counts


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen2", False), ("qwen3", False)])
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_every_vllm_parameter_is_the_trainers_at_the_start_and_after_two_steps(tmp_path, tuner, family, tied):
    model = write_tiny_model(tmp_path / "model", family, tie_word_embeddings=tied)
    flags = layout(2, tp=2, vllm_tp=2, tuner_type=tuner, sleep_level=2, offload_model=True)
    ranks, words = words_for(model, tmp_path, flags)
    for strays, logprobs in run_ranks(ranks, strays_at_each_step, words):
        assert strays == [[], [], []]
        assert len(set(logprobs)) == 3


def test_a_shared_run_of_a_gigabyte_never_holds_much_more_than_its_shard(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 10}
    model = write_tiny_model(tmp_path / "model", **sizes)
    total = (model / "model.safetensors").stat().st_size
    assert total > 2**30
    small = {"max_steps": 2, "max_completion_length": 3, "global_batch_size": 4}
    ranks, words = words_for(model, tmp_path, layout(2, tp=2, vllm_tp=2, tuner_type="lora", **small))
    for peak in run_ranks(ranks, peak_through_two_steps, words):
        print(f"peak over shard: {peak / (total / 2):.3f}")
        assert 1 < peak / (total / 2) < 1.3
    (model / "model.safetensors").unlink()


def synced(run):
    return [line["sync/bytes"] for line in read_lines(run / "logging.jsonl")]


@pytest.mark.parametrize("flags", [layout(1), layout(4, tp=2, vllm_tp=2, sleep_level=2)], ids=["transformers", "vllm"])
def test_shared_weights_need_no_sync(tmp_path, flags):
    run = train(write_tiny_model(tmp_path / "model"), tmp_path, **flags)
    assert synced(run) == [0, 0, 0]
    assert_replays(run)


@pytest.mark.parametrize(
    ("vllm_tp", "sleep_level", "base_sent"), [(2, 2, [0, 0, 0]), (1, 1, [1, 0, 0]), (1, 2, [1, 1, 1])]
)
def test_a_frozen_base_is_sent_only_to_a_sampler_that_lacks_it(tmp_path, vllm_tp, sleep_level, base_sent):
    model = write_tiny_model(tmp_path / "model")
    run = train(model, tmp_path, tuner_type="lora", **layout(2, tp=2, vllm_tp=vllm_tp, sleep_level=sleep_level))
    base, adapters = (
        sum(4 * prod(tensor.shape) for tensor in load_file(path).values())
        for path in (model / "model.safetensors", run / "checkpoint-1/adapter_model.safetensors")
    )
    for sent, copies in zip(synced(run), base_sent, strict=True):
        assert adapters <= sent - 2 * copies * base <= 2 * adapters


@pytest.mark.parametrize(
    "flags",
    [
        layout(2, tp=2, vllm_tp=1, sleep_level=1, weight_decay=0.1),
        layout(4, pp=2, vllm_tp=2, sleep_level=2),
        layout(2, tp=2, vllm_tp=2),
    ],
    ids=["tp2-vllm1", "pp2-dp2-vllm2", "shared"],
)
def test_full_fine_tuning_with_both_offloads_trains_as_plain_transformers_would(tmp_path, flags):
    model = write_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    assert_replays(train(model, tmp_path, offload_model=True, offload_optimizer=True, **flags))


@pytest.mark.parametrize(
    ("vllm_tp", "offload", "shards"), [(1, False, (3, 3)), (1, True, (0, 2)), (2, True, (1, 2))], ids=str
)
def test_offloading_frees_all_that_the_sampler_does_not_read(tmp_path, vllm_tp, offload, shards):
    ranks, words = words_for(
        write_tiny_model(tmp_path / "model"), tmp_path, layout(2, tp=2, vllm_tp=vllm_tp, offload_model=offload)
    )
    assert run_ranks(ranks, bytes_on_the_device, words) == [shards] * 2


def test_an_offloaded_reference_never_meets_the_gradients(tmp_path):
    ranks, words = words_for(write_tiny_model(tmp_path / "model"), tmp_path, layout(1, offload_model=True))
    ((before, during),) = run_ranks(ranks, gradients_beside_the_reference, words)
    assert before > during == 0


def test_the_hosts_optimizer_clips_and_moves_bf16_weights_as_the_devices_does(tmp_path):
    model, results = write_tiny_model(tmp_path / "model"), []
    for on_host in (False, True):
        flags = layout(1, torch_dtype="bfloat16", offload_optimizer=on_host, max_grad_norm=1e-3, adam_epsilon=1e-5)
        ranks, words = words_for(model, tmp_path, flags)
        results += run_ranks(ranks, two_updates, words)
    (norms, change), (host_norms, host_change) = results
    assert min(norms) > 1e-2 and change.count_nonzero() > len(change) / 10
    assert host_norms == pytest.approx(norms, rel=1e-3)
    assert (host_change - change).norm() < 0.01 * change.norm()


def test_the_hosts_optimizer_takes_a_ranks_own_cores_or_its_share_of_common_ones():
    assert run_ranks(2, cores_under_each_binding) == [[8, 8, 1]] * 2


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_bf16_at_learning_rate_zero_is_unchanged_by_offloading(tmp_path, tuner):
    model = write_tiny_model(tmp_path / "model")
    turns = {"offload_model": True, "offload_optimizer": True, "sleep_level": 2, "max_completion_length": 2}
    flags = layout(2, pp=2, vllm_tp=1, torch_dtype="bfloat16", learning_rate=0, tuner_type=tuner, **turns)
    run = train(model, tmp_path, **flags)
    first, last = (load_file(next(run.glob(f"checkpoint-{step}/*.safetensors"))) for step in (1, 3))
    torch.testing.assert_close(last, first, atol=0, rtol=0)
    assert all(line["kl"] == 0 for line in read_lines(run / "logging.jsonl"))


def test_running_out_of_memory_names_the_phase_and_the_flag(tmp_path):
    # The plugin's hook makes the training pass ask for more memory than any machine has.
    (plugin := tmp_path / "plugin.py").write_text(
        "import torch\n"
        "def greedy(module, inputs):\n"
        "    if torch.is_grad_enabled() and 'ColumnParallel' in type(module).__name__: torch.empty(2**58)\n"
        "torch.nn.modules.module.register_module_forward_pre_hook(greedy)\n"
        "def checksum(completion_ids): return [ids[0] for ids in completion_ids]"
    )
    outcome = hybrid_grpo(train_words(write_tiny_model(tmp_path / "model"), tmp_path, external_plugins=plugin))
    assert outcome.status == 2
    assert "Out of memory while training. Lower --micro_batch_tokens" in outcome.output
    assert "Traceback" not in outcome.output


@pytest.mark.gpu
@pytest.mark.parametrize("use_vllm", [False, True])
def test_a_cuda_run_with_both_offloads_trains_as_plain_transformers_would(tmp_path, use_vllm):
    if use_vllm:
        pytest.importorskip("vllm")
    flags = layout(1, vllm_tp=1, sleep_level=1) if use_vllm else layout(1)
    model = write_tiny_model(tmp_path / "model", "qwen3")
    assert_replays(train(model, tmp_path, offload_model=True, offload_optimizer=True, **flags))
