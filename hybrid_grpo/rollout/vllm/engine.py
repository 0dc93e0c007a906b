"""vLLM as a sampler, in the trainer's own processes.

On a CPU, importing this module does all of vLLM's slow imports, so that ranks forked afterwards inherit them.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.distributed.memory import count_unmapped
from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.initial_weights import read_constants
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout
from hybrid_grpo.rollout.base import (
    CACHE,
    WEIGHTS,
    Replica,
    Request,
    Response,
    SleepState,
    check_finite,
    check_idle,
    check_shared,
)
from hybrid_grpo.rollout.vllm.args import start_engine  # prepares the environment for the imports below
from hybrid_grpo.rollout.vllm.patches import temper_raw_logprobs

# isort: split
from vllm import RequestOutput, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import FinishReason

from hybrid_grpo.rollout.vllm.weights import AdapterSlot, constants_of, parameters_of


class EngineMemory:
    """Releases and restores vLLM's GPU memory.

    Level 0 releases nothing. Other levels release the KV cache, and also the weights unless they are shared.
    """

    def __init__(self, engine: Any, level: int, shared: bool, device: torch.device) -> None:
        self._engine, self._level, self._device = engine, level, device
        self._tags: set[str] = set()
        if level > 0:
            self._tags = {CACHE} if shared else {CACHE, WEIGHTS}
        self._released: set[str] = set()
        # At level 2 vLLM drops only parameters. LoRA's buffers and RoPE's tables go to the CPU, as at level 1.
        self.drops_weights = level == 2 and not shared

    def release(self) -> None:
        if self._released == self._tags:
            return
        if WEIGHTS in self._tags:
            self._engine.sleep(self._level)
        else:
            self._engine.sleep(0)  # only pauses the scheduler, as the release demands
            self._engine.release_kv_cache_memory()
        self._released = set(self._tags)
        self._record_released_bytes()

    def restore(self, tag: str) -> None:
        """Restore the weights or the KV cache.

        vLLM first empties torch's cache, so the trainer only has to free tensors.
        """
        if tag not in self._released:
            return
        try:
            self._engine.wake_up([tag])
        except RuntimeError as error:
            if "out of memory" in str(error):  # vLLM's allocator asks the driver itself, and has no class for this
                raise torch.OutOfMemoryError(f"vLLM can't take back its {tag}: {error}") from error
            raise
        self._released.remove(tag)
        self._record_released_bytes()

    def restore_for_shutdown(self) -> None:
        """Wake everything before shutdown. Otherwise vLLM unmaps sleeping memory twice, which the driver refuses."""
        with suppress(torch.OutOfMemoryError):  # the work is done, so this is no reason to fail
            self.restore(WEIGHTS)
            self.restore(CACHE)

    def _record_released_bytes(self) -> None:
        """Record how much memory is asleep, for the memory metrics.

        Relies on the allocator's table of its allocations, whose handles are (device, size, address, ...).
        """
        if self._device.type == "cuda":
            from vllm.device_allocator import get_mem_allocator_instance

            allocations = get_mem_allocator_instance().pointer_to_data.values()
            count_unmapped(self._device, sum(each.handle[1] for each in allocations if each.is_asleep))


class VllmSampler:
    """A colocated vLLM engine. All ranks build it together.

    `weights` holds vLLM's live parameters: write into them, and never rebind them.
    """

    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        world: World,
        settings: SamplerSettings,
        max_model_len: int,
        kv_cache_bytes: int | None,
        *,
        shared: Weights | None = None,
        lora: Lora | None = None,
        sleep_level: int = 0,
    ) -> None:
        """If given, `shared` are the trainer's weights, which have vLLM's shards and become vLLM's parameters."""
        self._engine = start_engine(
            source,
            dtype,
            world,
            settings,
            max_model_len,
            kv_cache_bytes,
            shared=shared,
            lora=lora,
            sleeps=sleep_level > 0,
        )
        self._device, self._shared, self._sleep_state = world.device, shared, SleepState()
        self._memory = EngineMemory(self._engine, sleep_level, shared is not None, world.device)
        # Relies on the engine running in this process, where a call returns the worker's objects and not copies.
        (runner,) = self._engine.collective_rpc(lambda worker: worker.model_runner)
        temper_raw_logprobs(runner.sampler)
        tp_size = self._engine.vllm_config.parallel_config.tensor_parallel_size
        spec = source.spec
        shard_specs = sampler_shard_specs(spec, world.size, tp_size)
        self._slot = AdapterSlot(runner, spec, lora, shard_specs, world.rank) if lora else None
        self.replica = Replica.form(world, tp_size, self._engine.vllm_config.scheduler_config.max_num_seqs)
        self._scheduled: dict[str, Any] = {}  # the scheduler's own record of each request in flight
        self.weights = Weights(sharded_layout(spec, shard_specs), world.rank, parameters_of(runner.get_model()))
        self.adapters = self._slot.factors if self._slot else None
        self.policy_version = 0
        self._constants = constants_of(runner.get_model()), read_constants(source, torch.device("cpu"))
        # The few small weights that vLLM holds in float32, whatever the run's dtype.
        own = self.weights.tensors
        self.unshared = {name for name in own if not shared or own[name].dtype != shared.tensors[name].dtype}
        self._check_shared()  # some platforms repack weights once they are loaded

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Relies on the engine's `output_processor`, which gives its tokenizer to each request that asks for text."""
        self._engine.output_processor.tokenizer = tokenizer

    def submit(self, requests: Sequence[Request]) -> None:
        self._sleep_state.check_awake()
        adapter = self._slot.request if self._slot else None
        for request in requests:
            prompt = tokens_input(list(request.prompt_ids))
            own_id = self._engine.add_request(
                str(request.id), prompt, sampling_parameters(request), lora_request=adapter
            )
            # Relies on the in-process core's `scheduler`. Outputs report preemptions only with statistics on.
            self._scheduled[str(request.id)] = self._engine.engine_core.engine_core.scheduler.requests[own_id]

    def step(self) -> list[Response]:
        self._sleep_state.check_awake()
        outputs = self._engine.step()
        if not self._engine.has_unfinished_requests():
            self._drain()
        responses = (response_of(output, self._scheduled.pop(output.request_id).num_preemptions) for output in outputs)
        # Sorted, since vLLM adds a random suffix to each id, and the ranks of a replica must see one order.
        return sorted(map(check_finite, responses), key=lambda done: done.request_id)

    def pause(self) -> list[Response]:
        """Relies on the output processor's `request_states`. Only vLLM's asynchronous engine reports an abort."""
        states = self._engine.output_processor.request_states.values()
        outputs = [state.make_request_output([], None, FinishReason.ABORT, None) for state in states]
        responses = [response_of(each, self._scheduled[each.request_id].num_preemptions, True) for each in outputs]
        self.abort()
        return sorted(map(check_finite, responses), key=lambda paused: paused.request_id)

    def abort(self) -> None:
        self._engine.abort_request(list(self._scheduled))
        self._scheduled.clear()
        self._drain()

    def sleep(self) -> None:
        check_idle(self._engine.get_num_unfinished_requests(), "sleep")
        self._memory.release()
        self._sleep_state.sleep(drops_weights=self._memory.drops_weights)

    def wake_weights(self) -> bool:
        self._memory.restore(WEIGHTS)
        return self._sleep_state.wake_weights()

    def weights_changed(self, policy_version: int) -> None:
        check_idle(self._engine.get_num_unfinished_requests(), "change its weights")
        self._sleep_state.weights_changed()
        self._check_shared()
        parameters, values = self._constants
        for name, value in values.items():  # each time, since sleep may have dropped them
            parameters[name].data.copy_(value)
        if self._slot:
            self._slot.apply_lora_scale()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the writes may be queued on a stream other than vLLM's
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which the old weights computed.")
        self.policy_version = policy_version

    def wake_cache(self) -> None:
        self._sleep_state.require_written()
        self._memory.restore(CACHE)
        self._sleep_state.wake_cache()

    def close(self) -> None:
        """Shut vLLM down. This destroys every process group, including the trainer's."""
        self._memory.restore_for_shutdown()
        self._engine.engine_core.shutdown()

    def _check_shared(self) -> None:
        if self._shared:
            tensors = self.weights.tensors
            check_shared(self._shared.tensors, {name: tensors[name] for name in tensors.keys() - self.unshared})

    def _drain(self) -> None:
        """Finish the batch that async scheduling starts before it learns that the last request has stopped.

        That batch reads the weights and holds cache blocks. Relies on the in-process core's `scheduler` and
        `batch_queue`, which vLLM's own busy loop asks in the same way.
        """
        core = self._engine.engine_core.engine_core
        while core.scheduler.has_requests() or core.batch_queue:
            self._engine.step()


def sampling_parameters(request: Request) -> SamplingParams:
    """Return vLLM's parameters for a request."""
    options = request.options
    return SamplingParams(
        n=1,
        seed=request.seed,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        min_p=0.0,
        repetition_penalty=1.0,
        presence_penalty=0.0,
        frequency_penalty=0.0,
        stop_token_ids=list(options.stop_ids),
        ignore_eos=True,  # or the end tokens of generation_config.json would stop it too
        logprobs=0,  # only the sampled token's
        flat_logprobs=True,
        stop=list(options.stop_words),
        detokenize=bool(options.stop_words),
        skip_special_tokens=False,
        spaces_between_special_tokens=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def response_of(output: RequestOutput, preemptions: int | None = None, paused: bool = False) -> Response:
    """Convert a request's last output to a Response. An abort is an error, unless we have `paused` the request."""
    (completion,) = output.outputs
    if completion.finish_reason not in ("stop", "length") and not (paused and completion.finish_reason == "abort"):
        raise RuntimeError(f"vLLM ended request {output.request_id} with {completion.finish_reason!r}.")
    ids, stopped = tuple(completion.token_ids), completion.finish_reason == "stop"
    logprobs = tuple(entry[token].logprob for token, entry in zip(ids, completion.logprobs, strict=True))
    routes = None if completion.routed_experts is None else completion.routed_experts.tobytes()
    return Response(int(output.request_id), ids, logprobs, "stop" if stopped else "length", preemptions, routes)
