"""Estimates the seconds of a step from FLOPs, from the bytes that decoding reads, and from the bytes on each link.

The estimate ranks layouts. Its constants are assumptions: none was measured on a GPU or fitted to a run.
benchmarks/published_runs.py compares it with step times that other trainers have published.
"""

from dataclasses import astuple, dataclass
from functools import cache
from math import ceil, log2, prod

from hybrid_grpo.algorithm.schedule import batches_per_generation, prompts_per_generation
from hybrid_grpo.config.engines import MICRO_BATCHES_PER_STAGE, ParallelDims
from hybrid_grpo.models.blocks import FLOAT32
from hybrid_grpo.models.mixers import Attention
from hybrid_grpo.planning.hardware import BUSIEST_EXPERT_RANK
from hybrid_grpo.planning.memory import optimizer_share
from hybrid_grpo.planning.workload import Candidate, Workload

# Completions' lengths are taken to be spread evenly up to their limit. These are shares of the limit.
MEAN_LENGTH = 1 / 2
MEAN_POSITION = 1 / 3  # of a token in its completion

# Shares of a card's peak rates.
GEMM_EFFICIENCY = 0.6
ATTENTION_EFFICIENCY = 0.35
BANDWIDTH_EFFICIENCY = 0.75  # of memory, and of every link
FLOAT32_SPEED = 1 / 15  # without tensor cores

# Seconds that don't depend on sizes.
GRAPHED_LAYER = 40e-6  # a layer's kernels in a decode step, under CUDA graphs
EAGER_LAYER = 500e-6  # launching them from Python
LORA_LAUNCHES = 1.5  # times as many kernels, with adapters in the sampler
TRAINER_LAYER = 1e-3  # launching one pass through a layer
ALL_REDUCE = 10e-6  # inside a node
NETWORK_ROUND = 40e-6  # more, for each doubling of the nodes in an all-reduce
RELEASE = 0.25  # freeing memory and allocating it again, for sleep or an offload

ELEMENTWISE_TRIPS = 6  # reads and writes of a token's hidden and inner values in a layer, outside the GEMMs
ADAM_BYTES = 30  # read and written for a parameter
CPU_BYTES_PER_SECOND = 25e9  # a rank's share of the node's memory bandwidth


@dataclass(frozen=True)
class Seconds:
    """The estimated time of one optimizer step, without rewards, evaluation and checkpoints."""

    sampling: float  # 0 if a server samples, since its GPUs are unknown
    reference: float
    training: float  # forward and backward
    optimizer: float  # with the reduction of the gradients
    switching: float  # the weight sync, sleep and offloading

    @property
    def total(self) -> float:
        return sum(astuple(self))


class StepTime:
    """The time model of one job. It caches its parts, since a search asks for each of them many times."""

    def __init__(self, work: Workload) -> None:
        self._work, self._card = work, work.card
        spec, batch = work.spec, work.settings.batch
        peak = self._card.tflops * 1e12 * (FLOAT32_SPEED if work.itemsize == FLOAT32 else 1)
        self._gemm_rate, self._attention_rate = GEMM_EFFICIENCY * peak, ATTENTION_EFFICIENCY * peak
        self._memory_rate, self._pcie_rate = _rate(self._card.memory), _rate(self._card.pcie)
        self._steps_per_generation = batches_per_generation(batch, work.cluster.ranks) * batch.num_iterations
        self._chosen_share = spec.experts.per_token / spec.experts.count if spec.experts else 0

        # Sums over all layers, for one token.
        self._dense = self._experts = self._inner = self._attention_flops = 0.0
        self._attended: list[tuple[Attention, float]] = []  # with the keys that a token reads in all such layers
        context = work.usual_prompt_tokens + MEAN_POSITION * work.settings.completion_tokens
        for layer, indices in spec.distinct_layers.items():
            tensors, count = layer.tensors(spec.hidden), len(indices)
            self._dense += count * sum(prod(tensor.shape) for tensor in tensors if tensor.expert is None)
            self._experts += count * sum(prod(tensor.shape) for tensor in tensors if tensor.expert is not None)
            self._inner += count * layer.mlp.active_width
            if isinstance(mixer := layer.mixer, Attention):
                keys = count * min(context, mixer.window or context)
                self._attended.append((mixer, keys))
                self._attention_flops += 4 * mixer.heads * mixer.head_dim * keys
        self._head = spec.vocab * spec.hidden
        self._weight_bytes = 1 if spec.quantization else work.itemsize  # of a parameter in the layers

        self.sampling = cache(self._sampling)
        self.passes = cache(self._passes)
        self.optimizer = cache(self._optimizer)

    def of(self, candidate: Candidate, kv_cache: int) -> Seconds:
        """Return the candidate's step time with this many bytes of KV cache. More cache never makes it longer."""
        mesh = ParallelDims(candidate.tp, candidate.pp, candidate.cp, candidate.ep)
        reference, training = self.passes(mesh, candidate.recompute, candidate.micro_batch_tokens)
        return Seconds(
            sampling=self.sampling(candidate.sampler_tp, kv_cache),
            reference=reference,
            training=training,
            optimizer=self.optimizer(mesh, candidate.offload_optimizer),
            switching=self._switching(candidate) / self._steps_per_generation,
        )

    def _sampling(self, tp: int, kv_cache: int) -> float:
        """Return the prefill and the decode steps of one sampler, for one optimizer step."""
        work, load = self._work, self._work.sampler
        if load.settings.uses_server:
            return 0
        prompts = ceil(prompts_per_generation(work.settings.batch, work.cluster.ranks) * tp / work.cluster.ranks)
        sequences, longest = prompts * load.group_size, work.settings.completion_tokens
        at_once = max(load.sequences(tp) * min(kv_cache / load.batch_cache(tp), 1), 1)
        tokens = sequences * MEAN_LENGTH * longest
        # The sampler is full until the last sequence starts. Then it waits for the longest one.
        steps = max(sequences - at_once, 0) * MEAN_LENGTH * longest / at_once + longest
        if work.settings.batch.partial_rollouts:  # it stays full, and waits for nothing
            steps = tokens / at_once
        prefill = (
            prompts * work.usual_prompt_tokens * (self._token_flops / tp / self._gemm_rate + self._token_traffic(tp))
        )
        return (prefill + steps * self._decode_step(tp, tokens / steps)) / self._steps_per_generation

    def _decode_step(self, tp: int, sequences: float) -> float:
        work, spec, sampler = self._work, self._work.spec, self._work.settings.sampler
        experts_read = self._experts * (1 - (1 - self._chosen_share) ** sequences)
        weights = ((self._dense + experts_read) * self._weight_bytes + self._head * work.itemsize) / tp
        flops = sequences * (self._token_flops + 2 * self._head) / tp
        cached = sum(keys * mixer.cache_bytes_per_token(tp, work.itemsize) for mixer, keys in self._attended)
        cached += 2 * spec.state_bytes(tp, work.itemsize)  # read and written
        on_gpu = max(weights / self._memory_rate, flops / self._gemm_rate)
        on_gpu += sequences * (cached / self._memory_rate + self._token_traffic(tp))
        launches = len(spec.layers) * (LORA_LAUNCHES if work.lora else 1)
        nodes = 1 if work.cluster.in_a_node(tp) else max(tp / work.cluster.ranks_per_node, 2)
        latency = ALL_REDUCE + NETWORK_ROUND * log2(nodes) if tp > 1 else 0
        on_gpu += launches * GRAPHED_LAYER + 2 * len(spec.layers) * latency
        return on_gpu if sampler.use_vllm and not sampler.vllm_enforce_eager else max(on_gpu, launches * EAGER_LAYER)

    def _passes(self, mesh: ParallelDims, recompute: bool, row_tokens: int) -> tuple[float, float]:
        """Return the seconds of the reference pass, and those of the forward and backward passes."""
        work, spec = self._work, self._work.spec
        rows, tokens = self._rows(mesh, row_tokens)
        own = tokens / mesh.cp
        routed = own / mesh.tp * (BUSIEST_EXPERT_RANK if mesh.ep > 1 else 1)  # tokens at the busiest rank's experts
        held = self._dense / mesh.tp + self._experts / mesh.ep

        # One pass of a micro-batch through all layers.
        flops = 2 * (own * self._dense / mesh.tp + routed * self._chosen_share * self._experts)
        widening = 1 + work.itemsize if spec.quantization else 0  # bytes read and written for a weight
        gemms = flops / self._gemm_rate + held * (work.itemsize + widening) / self._memory_rate
        attention = own * self._attention_flops / mesh.tp / self._attention_rate
        copies = spec.experts.per_token if spec.experts else 0  # of a token, one for each of its experts
        values = own / mesh.tp * (len(spec.layers) * spec.hidden * (1 + copies) + self._inner)
        other = ELEMENTWISE_TRIPS * values * work.itemsize / self._memory_rate + own * self._token_traffic(mesh.tp)
        dispatched = 2 * len(spec.layers) * routed * copies * spec.hidden * work.itemsize
        other += self._exchange(dispatched, mesh.ep, mesh.ep)
        keys_and_values = tokens * spec.cache_bytes_per_token(mesh.tp, work.itemsize)
        other += self._exchange(keys_and_values, mesh.cp, mesh.tp * mesh.cp)

        launching = len(spec.layers) * TRAINER_LAYER
        forward = max(gemms + attention + other, launching)
        products = 1 if work.lora else 2  # a frozen weight has no gradient
        accumulation = 0 if work.lora else 2 * FLOAT32 * held / self._memory_rate
        backward = max(products * gemms + 2.5 * attention + other + accumulation, launching)
        head = 2 * own * self._head / mesh.tp / self._gemm_rate
        sent = own / mesh.tp * spec.hidden * work.itemsize / self._link(work.cluster.ranks) if mesh.pp > 1 else 0

        def pipeline(layers: float, head: float, sends: int) -> float:
            """The first micro-batch crosses every stage, and the others follow at the pace of the slowest stage."""
            each = layers / len(spec.layers)
            slowest = max(ceil(len(spec.layers) / mesh.pp) * each, len(spec.layers) // mesh.pp * each + head)
            return layers + head + (rows - 1) * slowest + (rows + mesh.pp - 2) * sends * sent

        reference = pipeline(forward, head, 1) / work.settings.batch.num_iterations if work.settings.loss.beta else 0
        return reference, pipeline((1 + recompute) * forward + backward, (1 + products) * head, 2)

    def _rows(self, mesh: ParallelDims, limit: int) -> tuple[int, float]:
        """Return a replica's micro-batches, and the tokens in each. Each piece of a group repeats its prompt."""
        work, group_size = self._work, self._work.settings.batch.num_generations
        prompt, completion = work.usual_prompt_tokens, MEAN_LENGTH * work.settings.completion_tokens
        completions = ceil(work.groups * group_size / work.replicas(mesh))
        groups, limit = ceil(completions / group_size), max(limit, work.sequence_tokens)
        pieces = groups * ceil(min(group_size, completions) / ((limit - prompt) // completion))
        tokens = pieces * prompt + completions * completion
        rows = ceil(pieces / max(limit // (tokens / pieces), 1))
        if mesh.pp > 1:
            rows = max(rows, min(pieces, MICRO_BATCHES_PER_STAGE * mesh.pp))
        return rows, tokens / rows

    def _optimizer(self, mesh: ParallelDims, on_cpu: bool) -> float:
        """Return the seconds to reduce the gradients, run Adam, and gather the new weights."""
        work, trained = self._work, self._work.trained
        stage_ranks, itemsize = work.cluster.ranks // mesh.pp, FLOAT32 + work.itemsize
        reduction = self._exchange(itemsize * trained.dense(mesh, 0), stage_ranks // mesh.tp, stage_ranks)
        reduction += self._exchange(itemsize * trained.experts(mesh, 0), stage_ranks // mesh.ep, stage_ranks)
        adam = ADAM_BYTES / self._memory_rate
        if on_cpu:  # gradients go there, and master weights come back
            adam = ADAM_BYTES / CPU_BYTES_PER_SECOND + 2 * FLOAT32 / self._pcie_rate
        return reduction + adam * optimizer_share(work, mesh, 0)

    def _switching(self, candidate: Candidate) -> float:
        """Return the seconds to go from training to sampling and back."""
        work = self._work
        trainers = work.base_bytes.on_trainer(candidate, 0)
        samplers = work.base_bytes.on_sampler(candidate.sampler_tp)
        seconds = RELEASE * ((candidate.sleep_level > 0) + candidate.offload_model)
        if candidate.offload_model and work.has_reference:
            seconds += trainers / self._pcie_rate
        if candidate.remote:  # through rank 0's link
            return seconds + work.trained.whole * work.itemsize / _rate(self._card.network)
        if candidate.shared:
            return seconds
        seconds += 2 * (candidate.offload_model * trainers + (candidate.sleep_level == 1) * samplers) / self._pcie_rate
        if not work.lora or candidate.sleep_level == 2:
            widest = max(candidate.tp, candidate.ep, candidate.sampler_tp)
            seconds += samplers / self._link(work.cluster.ranks if candidate.pp > 1 else widest)
        return seconds

    @property
    def _token_flops(self) -> float:
        """The FLOPs of the layers' GEMMs for one token."""
        return 2 * (self._dense + self._chosen_share * self._experts)

    def _token_traffic(self, tp: int) -> float:
        """Return the seconds for a token's two all-reduces in every layer. Each is a reduce-scatter and a gather."""
        spec = self._work.spec
        return self._exchange(4 * len(spec.layers) * spec.hidden * self._work.itemsize, tp, tp)

    def _exchange(self, size: float, ranks: int, span: int) -> float:
        """Return the seconds to gather, scatter or swap `size` bytes among `ranks` of `span` consecutive ranks."""
        return size * (ranks - 1) / ranks / self._link(span)

    def _link(self, span: int) -> float:
        """Return the bytes per second of the slowest link among `span` consecutive ranks."""
        return _rate(self._card.peer if self._work.cluster.in_a_node(span) else self._card.network)


def _rate(peak_gb_per_second: float) -> float:
    return BANDWIDTH_EFFICIENCY * peak_gb_per_second * 1e9
