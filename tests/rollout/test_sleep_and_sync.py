"""Shared weights, adapters and sleep over three updates, against transformers and PEFT. Each case starts one engine."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid_grpo.config.inputs import ModelSettings
from hybrid_grpo.distributed import memory
from hybrid_grpo.models.blocks import EMBEDDING, HEAD
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import EVERY_RANK
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, unsharded_layout
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Transfer
from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import (
    build,
    error_of,
    largest_error,
    needs_vllm,
    reference_model,
    requests,
    trainer_weights,
    write,
)
from tests.support.allocations import Allocations
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config, write_tiny_model

UPDATES = 3
ASKED = requests(max_tokens=5)
TIED = {"tie_word_embeddings": True}
ONE_KV_HEAD = {"num_key_value_heads": 1}
ALL = ("all-linear",)
NORM = "model.norm.weight"


@dataclass(frozen=True)
class Case:
    engine: str
    family: str
    tp_size: int = 1
    shared: bool = False
    level: int = 0
    targets: tuple[str, ...] = ()  # none is full fine-tuning
    rank: int = 5
    config: dict = field(default_factory=dict)
    ships_head: bool = False  # as some tied checkpoints do

    @property
    def drops_weights(self):
        return self.level == 2 and not self.shared

    def lora(self, spec):
        if not self.targets:
            return None
        chosen = {"lora_rank": self.rank, "lora_alpha": 7, "target_modules": self.targets}
        return Lora.of(ModelSettings(model="tiny", tuner_type="lora", **chosen), spec)


CASES = {
    "transformers-llama-shared": Case("transformers", "llama", shared=True),
    "transformers-qwen2-shared-lora-tied": Case("transformers", "qwen2", shared=True, targets=ALL, config=TIED),
    "transformers-qwen3-lora": Case("transformers", "qwen3", targets=("v_proj", "down_proj")),
    "vllm-llama-tp1-shared-tied-sleep0": Case("vllm", "llama", 1, True, 0, config=TIED, ships_head=True),
    "vllm-llama-tp2-shared-lora-sleep2": Case("vllm", "llama", 2, True, 2, ("q_proj", "v_proj"), 8),
    "vllm-qwen2-tp2-shared-lora-tied-sleep1": Case("vllm", "qwen2", 2, True, 1, ALL, config=TIED | ONE_KV_HEAD),
    "vllm-qwen3-tp2-shared-sleep2": Case("vllm", "qwen3", 2, True, 2),
    "vllm-qwen3-tp1-shared-lora-tied-sleep0": Case("vllm", "qwen3", 1, True, 0, ALL, 1, TIED, ships_head=True),
    "vllm-qwen2-tp1-lora-sleep1": Case("vllm", "qwen2", 1, False, 1, ("k_proj", "up_proj", "o_proj"), 17),
    "vllm-qwen3-tp2-lora-sleep2": Case("vllm", "qwen3", 2, False, 2, ALL, config=ONE_KV_HEAD),
    "vllm-llama-tp1-sleep2": Case("vllm", "llama", 1, False, 2),
}
GPU_CASES = {
    "transformers-shared-lora": Case("transformers", "qwen2", shared=True, targets=ALL),
    "vllm-shared-lora-sleep1": Case("vllm", "qwen2", 1, True, 1, ALL),
    "vllm-lora-sleep2": Case("vllm", "qwen3", 1, False, 2, ("q_proj", "v_proj")),
}


def write_versions(root, case, **config):
    """For each update: the folder of its base, its adapters, and the model that it stands for."""
    versions = []
    for seed in range(UPDATES):
        folder = write_tiny_model(root / str(seed), case.family, 0 if case.targets else seed, **case.config | config)
        if case.ships_head:
            tensors = load_file(folder / "model.safetensors")
            save_file(tensors | {HEAD: tensors[EMBEDDING].clone()}, folder / "model.safetensors", {"format": "pt"})
        model, factors = reference_model(folder), None
        if case.targets:
            model, factors = with_random_adapters(model, case, seed)
        versions.append((folder, factors, model))
    return versions


def with_random_adapters(model, case, seed):
    peft = pytest.importorskip("peft")

    targets = "all-linear" if case.targets == ALL else list(case.targets)
    model = peft.get_peft_model(model, peft.LoraConfig(r=case.rank, lora_alpha=7, target_modules=targets)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1, generator=generator)
    return model, {name: factor.numpy() for name, factor in peft.get_peft_model_state_dict(model).items()}


def send_adapters(world, sampler, lora, factors):
    shapes = checkpoint_shapes(lora)
    copies = plan(unsharded_layout(shapes, {EVERY_RANK: shapes}), sampler.adapters.layout)
    whole = {name: torch.from_numpy(factor) for name, factor in factors.items()}
    Transfer(copies, world, torch.float32, 2**20).run(whole, sampler.adapters.tensors)


def fingerprint(weights):
    return [
        (p.data_ptr(), p._version, p.requires_grad, dict(vars(p)), p.sum().item()) for p in weights.tensors.values()
    ]


def storages(weights):
    return {tensor.untyped_storage().data_ptr() for tensor in weights.tensors.values()}


def take_turns(world, case, versions, dtype=torch.float32, kv_cache_bytes=2**22):
    first = versions[0][0]
    spec = ModelSource.open(str(first)).spec
    lora, trainer = case.lora(spec), trainer_weights(world, spec, case.tp_size, dtype)
    write(world, trainer, first)
    before = fingerprint(trainer)
    shared = trainer if case.shared else None
    sampler = build(
        world, case.engine, first, case.tp_size, dtype, kv_cache_bytes, case.level, shared=shared, lora=lora
    )
    sampler.sleep()
    seen = {"trainer kept": fingerprint(trainer) == before, "dropped": [], "responses": []}
    seen["asleep"] = [error_of(sampler.submit, ASKED), error_of(sampler.step)]
    seen["out of order"] = [error_of(sampler.weights_changed, 9), error_of(sampler.wake_cache)]

    def turn(version, changed):
        folder, factors = versions[version]
        dropped = sampler.wake_weights()
        if dropped:
            seen["unsent"] = error_of(sampler.wake_cache)
        if dropped or (changed and (version == 0 or not lora)):  # a frozen base is sent once
            write(world, shared or sampler.weights, folder)
        if dropped or changed:
            if lora:
                send_adapters(world, sampler, lora, factors)
            sampler.weights_changed(version)
        sampler.wake_cache()
        seen["dropped"].append(dropped)
        seen["responses"].append(complete(sampler, ASKED))

    for version in range(UPDATES):
        turn(version, changed=True)
        free = free_bytes(world)
        sampler.sleep()
        seen["freed"] = free_bytes(world) - free
        seen["left out of the peak"] = memory._GPU.unmapped
        sampler.sleep()
    turn(UPDATES - 1, changed=False)  # an evaluation straight after a rollout
    turn(UPDATES - 1, changed=False)  # and waking what is awake
    seen["one copy"] = storages(sampler.weights) == storages(trainer)
    seen["scaled twice"] = error_of(sampler.weights_changed, 9)
    trainer.tensors[NORM].data = trainer.tensors[NORM].data.clone()
    seen["moved"] = error_of(sampler.weights_changed, 9)
    sampler.submit(ASKED)
    seen["busy"] = error_of(sampler.sleep)
    sampler.close()
    return seen


def free_bytes(world):
    return torch.cuda.mem_get_info()[0] if world.device.type == "cuda" else 0


def run_case(case, versions, *args):
    ranks = run_ranks(case.tp_size, take_turns, case, [version[:2] for version in versions], *args)
    models = [model for *_, model in versions]
    return SimpleNamespace(case=case, ranks=ranks, seen=ranks[0], models=models + models[-1:] * 2)


def errors(run):
    return [largest_error(model, ASKED, turn) for model, turn in zip(run.models, run.seen["responses"], strict=True)]


def parameters(cases):
    return [
        pytest.param(case, id=name, marks=needs_vllm if case.engine == "vllm" else ()) for name, case in cases.items()
    ]


@pytest.fixture(scope="module", params=parameters(CASES))
def run(request, tmp_path_factory):
    return run_case(request.param, write_versions(tmp_path_factory.mktemp("versions"), request.param))


def test_every_turn_samples_from_the_current_policy(run):
    assert max(errors(run)) < 1e-4, errors(run)
    assert largest_error(run.models[0], ASKED, run.seen["responses"][1]) > 0.1  # a stale one would show
    assert all(seen["responses"] == run.seen["responses"] for seen in run.ranks)


def test_only_level_2_asks_for_weights_again_and_only_for_its_own(run):
    assert run.seen["dropped"] == [run.case.drops_weights] * (UPDATES + 1) + [False]
    assert ("Sleep dropped" in run.seen.get("unsent", "")) == run.case.drops_weights


def test_shared_weights_stay_in_the_trainers_storage(run):
    assert all(seen["one copy"] == run.case.shared for seen in run.ranks)


def test_start_up_and_sleep_leave_the_trainers_parameters_alone(run):
    assert all(seen["trainer kept"] for seen in run.ranks)


def test_a_shared_weight_that_has_moved_is_an_error(run):
    assert (f"{NORM} at different addresses" in run.seen["moved"]) == run.case.shared


def test_vllm_never_scales_an_adapter_twice(run):
    assert ("scaled twice" in run.seen["scaled twice"]) == (run.case.engine == "vllm" and bool(run.case.targets))


def test_calls_out_of_order_are_errors(run):
    assert all("sampler is asleep" in error for error in run.seen["asleep"])
    assert all("weights are asleep" in error for error in run.seen["out of order"])
    assert "can't sleep with 6 requests in flight" in run.seen["busy"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", parameters(GPU_CASES))
def test_on_a_gpu_cuda_graphs_follow_every_update_and_sleep_frees_the_cache(case, tmp_path):
    cache_bytes = 2**32  # far more than other tests on this GPU allocate meanwhile
    run = run_case(case, write_versions(tmp_path, case, head_dim=64), torch.bfloat16, cache_bytes)
    assert max(errors(run)) < 0.5, errors(run)  # rounding to bfloat16; a stale policy costs over 1
    assert run.seen["one copy"] == case.shared
    assert run.seen["trainer kept"]
    assert case.level == 0 or run.seen["freed"] > 0.5 * cache_bytes
    assert case.level == 0 or run.seen["left out of the peak"] > 0.9 * cache_bytes


def start_counting(world, case, folder):
    spec = ModelSource.open(str(folder)).spec
    trainer = trainer_weights(world, spec, case.tp_size, torch.float32)
    shared = trainer if case.shared else None
    with Allocations() as allocations:
        build(world, case.engine, folder, case.tp_size, kv_cache_bytes=2**19, shared=shared, lora=case.lora(spec))
    return allocations.peak / sum(tensor.nbytes for tensor in trainer.tensors.values())


COUNTED = {
    "transformers": Case("transformers", "qwen2", shared=True),
    "vllm-transformers-backend": Case("vllm", "qwen2", 2, True, targets=ALL),
    "vllm-native": Case("vllm", "qwen3", 1, True, config=TIED),
    "vllm-with-its-own-copy": Case("vllm", "qwen3"),
}


@pytest.mark.parametrize("case", parameters(COUNTED))
def test_start_up_never_allocates_a_matrix_that_is_shared(case, tmp_path):
    """Any one of the embedding, the head and the MLP's matrices is over a tenth of this model."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 32768, "vocab_size": 32771}
    tiny_config(case.family, **sizes | case.config).save_pretrained(tmp_path)
    for share in run_ranks(case.tp_size, start_counting, case, tmp_path):
        assert share < 0.1 if case.shared else share > 1
