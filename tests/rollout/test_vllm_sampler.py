"""What is particular to vLLM, and the private names of it that the sampler relies on."""

import inspect
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import build, error_of, largest_error, load, needs_vllm, reference_model, requests
from tests.support.ranks import in_fresh_process, run_ranks
from tests.support.tiny import write_tiny_model

pytestmark = needs_vllm
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [write_tiny_model(tmp_path_factory.mktemp("model"), "llama", seed) for seed in (0, 1)]


def misuse(world, old, new):
    sampler = build(world, "vllm", old)
    load(world, sampler, old)
    complete(sampler, requests())
    engine = sampler._engine
    # Relies on the scheduler's block pool: a block that is still held makes vLLM refuse the reset.
    engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool.get_new_blocks(1)
    seen = {"refused reset": error_of(load, world, sampler, new), "stale": complete(sampler, requests())}
    seen["sleep"] = error_of(engine.collective_rpc, "sleep")
    norm = sampler.weights.tensors[NORM]
    norm.data = norm.data.clone()
    return seen | {"moved": error_of(complete, sampler, requests())}


@pytest.fixture(scope="module")
def misused(folders):
    return run_ranks(1, misuse, *folders)[0]


def test_a_prefix_cache_that_stays_is_an_error_because_it_would_serve_old_weights(misused, folders):
    assert "kept its prefix cache" in misused["refused reset"]
    model = reference_model(folders[1])
    assert largest_error(model, requests()[:4], misused["stale"][:4]) < 5e-5  # prompts shorter than a block
    assert largest_error(model, requests()[4:], misused["stale"][4:]) > 0.5


def test_a_parameter_that_has_moved_stops_sampling(misused):
    assert f"{NORM} has moved" in misused["moved"]


def test_a_release_that_would_free_nothing_on_a_gpu_raises(misused):
    assert "Without enable_sleep_mode" in misused["sleep"]


def sample_under_pressure(world, folder):
    from hybrid_grpo.rollout.vllm import args as vllm_engine

    vllm_engine.VLLM_MAX_SEQUENCES, vllm_engine.VLLM_MAX_BATCHED_TOKENS = 8, 16
    sampler = build(world, "vllm", folder, kv_cache_bytes=8 * 16 * 1536)  # 8 blocks
    load(world, sampler, folder)
    # Relies on the scheduler calling _preempt_request for each request that it evicts.
    scheduler, evicted = sampler._engine.engine_core.engine_core.scheduler, []
    preempt = scheduler._preempt_request
    scheduler._preempt_request = lambda *args, **kwargs: evicted.append(1) or preempt(*args, **kwargs)
    return complete(sampler, requests(max_tokens=30, stop_ids=())), len(evicted)


def test_chunked_prefills_and_preemptions_change_nothing(folders):
    ((responses, evictions),) = run_ranks(1, sample_under_pressure, folders[0])
    assert evictions > 0
    assert largest_error(reference_model(folders[0]), requests(max_tokens=30, stop_ids=()), responses) < 5e-5


def sample_asynchronously(world, old, new):
    from hybrid_grpo.rollout.cpu_plugin.platform import PlainCpuPlatform

    configure = PlainCpuPlatform.check_and_update_config

    def as_on_a_gpu(config):
        configure(config)
        config.scheduler_config.async_scheduling = True

    PlainCpuPlatform.check_and_update_config = staticmethod(as_on_a_gpu)
    sampler = build(world, "vllm", old)
    load(world, sampler, old)
    complete(sampler, requests(stop_ids=tuple(range(128))))
    queued = len(sampler._engine.engine_core.engine_core.batch_queue)
    load(world, sampler, new)
    return queued, complete(sampler, requests())


def test_async_scheduling_leaves_no_batch_running_after_the_last_stop(folders):
    ((queued, responses),) = run_ranks(1, sample_asynchronously, *folders)
    assert queued == 0
    assert largest_error(reference_model(folders[1]), requests(), responses) < 5e-5


def live_and_end(world, folder, output):
    from vllm.model_executor.models import registry

    registry._LazyRegisteredModel.inspect_model_cls = None  # relies on this being what starts the subprocess
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    environment = dict(os.environ)
    sampler = build(world, "vllm", folder, tp_size=2)
    load(world, sampler, folder)
    complete(sampler, requests())
    sampler.close()
    return set(os.environ.items()) ^ set(environment.items())


def test_an_engine_prints_nothing_changes_no_variable_and_inspects_no_model(folders, tmp_path):
    assert run_ranks(2, live_and_end, folders[0], tmp_path / "output") == [set(), set()]
    assert (tmp_path / "output").read_text() == ""


PROGRAM = """
import sys
from pathlib import Path
from tests.rollout.harness import build, load, requests
from hybrid_grpo.rollout.generate import complete
from hybrid_grpo.distributed.world import World

world = World.join(sys.argv[1])
sampler = build(world, "vllm", Path(sys.argv[2]))
load(world, sampler, Path(sys.argv[2]))
print(len(complete(sampler, requests(top_p=0.9))))
sampler.close()
world.leave()
"""


def test_a_fresh_interpreter_needs_no_variable_and_exits_in_silence(folders, tmp_path):
    """Forked ranks inherit vLLM's import and skip the exit handlers, so they show neither."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-c", PROGRAM, f"file://{tmp_path / 'rendezvous'}", folders[0]]
    result = subprocess.run(command, env=os.environ | place, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "6\n", "")


def bad_starts(world, folder):
    from hybrid_grpo.rollout.vllm.engine import VllmSampler

    def start(share, kv_cache_bytes):
        settings = SamplerSettings(vllm_tensor_parallel_size=1, vllm_gpu_memory_utilization=share)
        VllmSampler(ModelSource.open(str(folder)), torch.float32, world, settings, 96, kv_cache_bytes)

    return error_of(start, None, None), error_of(start, 0.5, 2**22), error_of(start, 0.5, None)


def test_the_cache_is_sized_one_way_and_on_a_cpu_in_bytes(folders):
    ((neither, both, share),) = run_ranks(1, bad_starts, folders[0])
    assert "exactly one" in neither
    assert "exactly one" in both
    assert "a KV cache of no given size" in share


def gpu_memory_arguments(world):
    from dataclasses import replace

    from hybrid_grpo.rollout.vllm.args import _device_arguments

    # isort: split
    from vllm.config import CacheConfig
    from vllm.v1.worker.utils import request_memory  # the GPU worker's check at start-up

    free, total = 20 * 2**30, 80 * 2**30
    torch.cuda.mem_get_info = lambda device: (free, total)
    world = replace(world, device=torch.device("cuda", 0))

    def check(share, kv_cache_bytes):
        arguments = _device_arguments(world, SamplerSettings(vllm_gpu_memory_utilization=share), kv_cache_bytes)
        del arguments["enforce_eager"]
        snapshot = SimpleNamespace(free_memory=free, total_memory=total, device_=world.device)
        request_memory(snapshot, CacheConfig(enable_extensible_kv_cache=False, **arguments))

    return error_of(check, None, 8 * 2**30), error_of(check, 0.2, None), error_of(check, 0.5, None)


def test_vllms_free_memory_check_passes_beside_a_trainer_or_the_user_learns_what_fits():
    ((sized, shared, too_much),) = run_ranks(1, gpu_memory_arguments)
    assert sized == shared == "no error"
    assert "--vllm_gpu_memory_utilization below 0.25" in too_much


def all_reduces_in_use(world, visible_gpus):
    from dataclasses import replace

    from hybrid_grpo.rollout.vllm import args as vllm_engine

    # isort: split
    from vllm import EngineArgs, envs

    os.environ["VLLM_ALLREDUCE_USE_FLASHINFER"] = "1"  # as a user with nvcc may ask
    vllm_engine.gpu_count = lambda: visible_gpus
    world = replace(world, device=torch.device("cuda", 0), local_size=4)
    arguments = EngineArgs(**vllm_engine._all_reduce_arguments(world))
    return [
        not arguments.disable_custom_all_reduce,
        envs.VLLM_ALLREDUCE_USE_SYMM_MEM,
        envs.VLLM_ALLREDUCE_USE_FLASHINFER,
    ]


@pytest.mark.parametrize("visible_gpus", [1, 4])
def test_a_rank_that_cannot_see_its_peers_gpus_reduces_through_nccl_alone(visible_gpus):
    assert run_ranks(1, all_reduces_in_use, visible_gpus) == [[visible_gpus == 4] * 3]


def gpu_sampler_signatures():
    import hybrid_grpo.rollout.vllm.engine  # noqa: F401

    # isort: split
    from vllm.v1.worker.gpu.sample.sampler import Sampler, SamplingStates

    return [list(inspect.signature(method).parameters) for method in (Sampler.sample, SamplingStates.apply_temperature)]


def test_the_gpu_runners_sampler_has_the_methods_that_tempering_wraps():
    sample, apply_temperature = in_fresh_process(gpu_sampler_signatures)
    assert sample[:5] == ["self", "logits", "expanded_idx_mapping", "idx_mapping", "idx_mapping_np"]
    assert apply_temperature == ["self", "logits", "expanded_idx_mapping", "idx_mapping_np"]
