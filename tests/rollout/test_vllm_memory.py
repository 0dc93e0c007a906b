"""What sharing, adapters and sleep rely on in vLLM, and what happens when they can't have it."""

import inspect
import logging
import os
from dataclasses import fields, replace
from importlib.resources import files
from typing import get_args

import pytest
import torch

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.lora import SLOT_RANKS, check_vllm_lora, slot_rank
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import build, error_of, load, needs_vllm, requests, trainer_weights
from tests.support.ranks import in_fresh_process, run_ranks
from tests.support.tiny import write_tiny_model

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=1)


def test_a_rank_is_rounded_up_to_a_size_that_vllm_allocates():
    assert [slot_rank(rank) for rank in (1, 2, 8, 9, 257, 512)] == [1, 8, 8, 16, 320, 512]


def test_adapters_that_vllm_cannot_serve_are_refused_with_a_fix():
    check_vllm_lora(512, float32=True, on_gpu=False)
    check_vllm_lora(8, float32=False, on_gpu=True)
    with pytest.raises(UserError, match="--lora_rank 513 is above 512"):
        check_vllm_lora(513, float32=False, on_gpu=False)
    with pytest.raises(UserError, match="--torch_dtype bfloat16"):
        check_vllm_lora(8, float32=True, on_gpu=True)


def sleep_badly(world, folder):
    from hybrid_grpo.rollout.cpu_plugin.worker import PlainWorker

    def no_room(self, tags):
        raise RuntimeError("CUDA Error: out of memory at csrc/cumem_allocator.cpp:139")

    def warm_up(self, original=PlainWorker.compile_or_warm_up_model):
        seen["while capturing"] = torch._C._accelerator_getAllocatorSettings()
        return original(self)

    seen = {}
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    PlainWorker.compile_or_warm_up_model = warm_up
    sampler = build(world, "vllm", folder, sleep_level=2)
    seen["afterwards"] = torch._C._accelerator_getAllocatorSettings()
    load(world, sampler, folder)
    sampler.sleep()
    (caches,) = sampler._engine.collective_rpc(lambda worker: worker.model_runner.kv_caches)
    seen["cache lost"] = [bool(cache.isnan().all()) for cache in caches]
    sampler.wake_weights()
    sampler.weights_changed(1)
    wake_up, PlainWorker.wake_up = PlainWorker.wake_up, no_room
    seen["no room"] = error_of(sampler.wake_cache)
    seen["after no room"] = error_of(sampler.step)
    PlainWorker.wake_up = wake_up
    sampler.wake_cache()
    seen["not sent again"] = error_of(complete, sampler, requests(max_tokens=1)[:1])
    sampler.sleep()
    sampler.close()
    return seen | {"closed asleep": sampler._engine.is_sleeping()}


@pytest.fixture(scope="module")
def slept(folder):
    return run_ranks(1, sleep_badly, folder)[0]


@needs_vllm
def test_a_cpu_loses_what_a_gpu_would(slept):
    assert slept["cache lost"] == [True]
    assert "not finite" in slept["not sent again"]


@needs_vllm
def test_no_room_to_wake_is_torchs_out_of_memory_error_and_leaves_the_sampler_asleep(slept):
    assert slept["no room"].startswith("OutOfMemoryError")
    assert "asleep" in slept["after no room"]


@needs_vllm
def test_an_engine_is_woken_before_its_memory_is_freed(slept):
    assert not slept["closed asleep"]


@needs_vllm
def test_expandable_segments_are_off_while_graphs_are_captured_and_on_again_for_the_trainer(slept):
    assert (slept["while capturing"], slept["afterwards"]) == ("expandable_segments:False", "expandable_segments:True")


def start_with_a_fault(world, folder, fault):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    def with_scratch(self, *, vllm_config, prefix, original=Qwen3ForCausalLM.__init__):
        original(self, vllm_config=vllm_config, prefix=prefix)
        self.scratch = torch.empty(3, 3)

    def repack(self, layer, original=UnquantizedLinearMethod.process_weights_after_loading):
        original(self, layer)
        layer.weight.data = layer.weight.data.clone()

    spec = ModelSource.open(str(folder)).spec
    if fault == "shape":
        tensors = [replace(each, shape=(7,)) if each.name == NORM else each for each in spec.tensors]
        vars(spec)["tensors"] = tuple(tensors)  # the cached property
    if fault == "meta":
        Qwen3ForCausalLM.__init__ = with_scratch
    if fault == "repacked":
        UnquantizedLinearMethod.process_weights_after_loading = repack
    shared = trainer_weights(world, spec, 1, torch.bfloat16 if fault == "dtype" else torch.float32)
    return error_of(lambda: build(world, "vllm", folder, shared=shared))


FAULTS = {
    "shape": f"{NORM} has shape [7], not [128]",
    "dtype": "not a contiguous torch.float32 tensor",
    "meta": "no memory that are not weights: .scratch",
    "repacked": "_proj.weight at different addresses (4 tensors in all)",
}


@needs_vllm
@pytest.mark.parametrize("fault", FAULTS)
def test_start_up_fails_if_it_cannot_share_everything(folder, fault):
    assert FAULTS[fault] in run_ranks(1, start_with_a_fault, folder, fault)[0]


def warnings_of_a_compilation():
    import hybrid_grpo.rollout.vllm.engine  # noqa: F401

    # isort: split
    from vllm.utils import jit_monitor

    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    jit_monitor.logger.addHandler(handler)
    jit_monitor.logger.setLevel(logging.WARNING)  # importing TRL, as other tests do, lowers vLLM's level to errors
    jit_monitor._handle_jit_event(backend="Triton", event="kernel JIT compilation", fn_name="softmax")
    jit_monitor.logger.warning_once("news")
    return said


@needs_vllm
def test_vllm_does_not_warn_that_the_trainer_compiles_its_kernels():
    assert in_fresh_process(warnings_of_a_compilation) == ["news"]


def gpu_facts():
    import hybrid_grpo.rollout.vllm.engine  # noqa: F401

    # isort: split
    from vllm.config.lora import MaxLoRARanks
    from vllm.device_allocator import DEFERRABLE_TAGS, AllocationData
    from vllm.device_allocator.sleep_mode_backend import CuMemBackend
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    shared = ("load_lora_model", "pin_lora", "_set_active_loras")
    sources = (GPUModelRunner.load_model, CuMemBackend.suspend, Worker.sleep)
    return {method.__name__: inspect.getsource(method) for method in sources} | {
        # Read as text, since importing it needs a GPU's driver.
        "wake_up": (files("vllm.device_allocator") / "cumem.py").read_text().partition("def wake_up(")[2],
        "ranks": get_args(MaxLoRARanks),
        "tags": DEFERRABLE_TAGS,
        "allocation": {field.name for field in fields(AllocationData)},
        "same LoRA": all(getattr(GPUModelRunner, name) is getattr(StandaloneCPUModelRunner, name) for name in shared),
    }


@needs_vllm
def test_vllms_gpu_code_does_what_the_cpu_plugin_stands_in_for():
    facts = in_fresh_process(gpu_facts)
    assert facts["ranks"] == SLOT_RANKS
    assert facts["tags"] == ("weights", "kv_cache")
    assert facts["allocation"] >= {"handle", "is_asleep"}
    assert "self.pointer_to_data" in facts["wake_up"] and "cpu_ptr, ptr, handle[1])" in facts["wake_up"]
    assert facts["same LoRA"]
    assert facts["load_model"].index("model_loader.load_model(") < facts["load_model"].index("self.load_lora_model(")
    assert facts["wake_up"].index("empty_cache()") < facts["wake_up"].index("_create_and_map(")
    assert '("weights", "runtime", "cudagraph"), discardable' in facts["suspend"]  # all but parameters is backed up
    assert "self._discardable_parameters(" in facts["sleep"]
