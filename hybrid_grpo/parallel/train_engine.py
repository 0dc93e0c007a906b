"""Builds a rank's policy, optimizer and reference model, and offloads them while the sampler runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain

import torch

from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed.memory import Phase, explain_oom
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import collect_notices, notify
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.parallel.extensions import TRANSFORMER_ENGINE, extension, keep_float32_exact
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.lm_head import FusedLMHead
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.flash4 import select_attention
from hybrid_grpo.parallel.model.linear import freeze_linears
from hybrid_grpo.parallel.model.lora import Adapters
from hybrid_grpo.parallel.offload import CpuOffload
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.resharding.initial_weights import InitialWeights
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.safetensors_io import WeightFiles


class TrainEngine:
    """The training side of a rank. All ranks build it together.

    With `keep_weights_on_gpu`, the policy's weights are never offloaded: a colocated sampler shares them, or a
        server has its own GPUs.
    """

    @explain_oom(Phase.LOAD)
    def __init__(
        self, world: World, settings: ResolvedSettings, initial_weights: InitialWeights, keep_weights_on_gpu: bool
    ) -> None:
        self._settings, self._parallel_state = (
            settings,
            ParallelState.start(world, settings.parallel, settings.batch.seed),
        )
        self._dtype = getattr(torch, settings.model.torch_dtype)
        if self._dtype == torch.float32 and extension(TRANSFORMER_ENGINE).is_active:
            keep_float32_exact()  # with local layers too: Megatron's router uses its GEMM whenever it is installed
        source, resumed = initial_weights.model.source, initial_weights.resumed
        self.lora = Lora.of(settings.model, source.spec)
        # For saving a full model in the format of its files:
        self.places = initial_weights.model.files.places
        with world.sync_errors(), collect_notices() as notices:
            self.carried = {} if self.lora else initial_weights.model.files.map_carried()
            version, tp = settings.parallel.flash_attention_version, self._parallel_state.groups.tp.size()
            select_attention(version, source.spec, tp, self._dtype, world.device)
        for notice in dict.fromkeys(chain(*world.gather(notices))):  # each rank checks its own GPU
            if world.is_main:
                notify(notice)
        model = PackedGPT(source, self._parallel_state, self._dtype, settings.parallel.gradient_checkpointing)
        model.load_constants(initial_weights.model.files.read_constants())
        if self.lora or not resumed:
            self._load(initial_weights.model.files, model.weights)
        adapters = Adapters(model, self.lora, self._parallel_state, settings.batch.seed) if self.lora else None
        self.adapters = adapters.weights if adapters else None
        if adapters and initial_weights.adapters and not resumed:
            self._load(initial_weights.adapters, adapters.weights)
        trained, table, on_cpu = (
            self.adapters or model.weights,
            self.lora or source.spec,
            settings.memory.offload_optimizer,
        )
        optimizer = Optimizer(model, trained, table, self._parallel_state, settings.optimizer, on_cpu)
        step = (
            resumed.load(trained, optimizer.state.for_loading, world, settings.sampler.bucket_bytes) if resumed else 0
        )
        if settings.memory.offload_model:
            optimizer.release_gradients()
        # After the optimizer: DDP briefly holds the policy's weights twice.
        reference = self._build_reference(initial_weights, adapters) if settings.loss.beta else None
        head = FusedLMHead(self._parallel_state, source.spec.vocab, settings.sampling.temperature, settings.loss)
        sizes = settings.parallel.micro_batch_tokens, settings.sampling.max_completion_length
        self.policy = Policy(self._parallel_state, model, reference, head, optimizer, settings.loss, *sizes)
        self.policy.version = step
        self._cpu_offload = (
            CpuOffload(model.weights) if settings.memory.offload_model and not keep_weights_on_gpu else None
        )

    def offload(self) -> Mapping[str, torch.Tensor]:
        """Free GPU memory until `onload`, with --offload_model. Returns the model's weights, on the GPU or the CPU."""
        if self._settings.memory.offload_model:
            self.policy.optimizer.release_gradients()
        if self._cpu_offload is None:
            return self.policy.model.weights.tensors
        self._cpu_offload.offload(0 if self.lora else self.policy.version)
        return self._cpu_offload.tensors

    @explain_oom(Phase.UPDATE)
    def onload(self) -> None:
        """Move the weights back to the GPU.

        The gradients are allocated later, so the reference can use their memory.
        """
        if self._cpu_offload is not None:
            self._cpu_offload.onload()

    def _build_reference(
        self, initial_weights: InitialWeights, adapters: Adapters | None
    ) -> Callable[[], AbstractContextManager[PackedGPT]]:
        """Return a function whose context manager yields the reference model, ready on the GPU."""
        if adapters and not initial_weights.reference:
            return partial(adapters.replaced_by, self._add_ref_adapters(adapters.model, initial_weights))
        stored = initial_weights.reference or initial_weights.model
        model = (
            PackedGPT(stored.source, self._parallel_state, self._dtype, recompute=False).requires_grad_(False).eval()
        )
        self._load(stored.files, model.weights)
        model.load_constants(stored.files.read_constants())
        if self.lora:  # the policy and the reference then round alike
            freeze_linears(model.decoder, self._parallel_state)
        if ref_adapters := self._add_ref_adapters(model, initial_weights):
            ref_adapters.switch(on=True)
        if not self._settings.memory.offload_model:
            return lambda: nullcontext(model)
        cpu_offload = CpuOffload(model.weights)
        cpu_offload.offload()
        return lambda: self._onload_reference(cpu_offload, model)

    def _add_ref_adapters(self, model: PackedGPT, initial_weights: InitialWeights) -> Adapters | None:
        """Add --ref_adapters to the model, switched off."""
        if not (initial_weights.ref_lora and initial_weights.ref_adapters):
            return None
        adapters = Adapters(model, initial_weights.ref_lora, self._parallel_state, seed=0, trainable=False)
        self._load(initial_weights.ref_adapters, adapters.weights)
        return adapters

    @contextmanager
    def _onload_reference(self, cpu_offload: CpuOffload, reference: PackedGPT) -> Iterator[PackedGPT]:
        """Move the reference model to the GPU, in the memory that the gradients otherwise use."""
        self.policy.optimizer.release_gradients()  # `offload` isn't called between the steps of one generation
        with explain_oom(Phase.UPDATE):
            cpu_offload.onload()
        yield reference
        cpu_offload.offload()

    def _load(self, files: WeightFiles, weights: Weights) -> None:
        files.load_into(weights, self._parallel_state.world, self._settings.sampler.bucket_bytes)
