"""A sampler that needs only transformers: a whole model on every rank."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field

import torch
from transformers import AutoModel, PreTrainedConfig

from hybrid_grpo.models.architecture import EMBEDDING, HEAD
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, whole_layout
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.rollout.checks import require_finite, require_idle
from hybrid_grpo.rollout.draws import draw, truncated
from hybrid_grpo.rollout.kv_batch import KvBatch
from hybrid_grpo.rollout.replica import Replica
from hybrid_grpo.rollout.sampler import Request, Response
from hybrid_grpo.runtime.world import World


@dataclass
class _Sequence:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def last_position(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids) - 1

    def response(self) -> Response | None:
        """None while it has further to go."""
        stopped = self.ids[-1] in self.request.options.stop_ids
        if not stopped and len(self.ids) < self.request.options.max_tokens:
            return None
        return Response(self.request.id, tuple(self.ids), tuple(self.logprobs), "stop" if stopped else "length")


class TransformersSampler:
    """Each step gives every request in flight one token. The weights are NaN until they are written."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, world: World) -> None:
        shapes = checkpoint_shapes(source.architecture)
        tensors = {
            name: torch.full(shape, torch.nan, dtype=dtype, device=world.device) for name, shape in shapes.items()
        }
        self.replica = Replica.form(world, size=1)
        self.weights = Weights(whole_layout(shapes, dict.fromkeys(range(world.size), shapes)), world.rank, tensors)
        self.policy_version = 0
        self._device = world.device
        self._decoder = _decoder_over(tensors, source.config)
        self._head = tensors[EMBEDDING if source.architecture.dims.tied else HEAD]
        self._waiting: list[Request] = []
        self._running: list[_Sequence] = []
        self._batch: KvBatch | None = None  # one row per running sequence

    def submit(self, requests: Sequence[Request]) -> None:
        self._waiting += requests

    @torch.inference_mode()
    def step(self) -> list[Response]:
        if not self._running and not self._waiting:
            return []
        parts: list[tuple[KvBatch, torch.Tensor]] = []
        if self._batch is not None:
            tokens = torch.tensor([sequence.ids[-1] for sequence in self._running], device=self._device)
            parts.append((self._batch, self._batch.extend(self._decoder, tokens)))
        prompts = [request.prompt_ids for request in self._waiting]
        # One prompt at a time needs no padding or mask, and bounds the activations.
        prefilled = {
            prompt: KvBatch.prefill(self._decoder, torch.tensor(prompt, device=self._device))
            for prompt in dict.fromkeys(prompts)
        }
        parts += [prefilled[prompt] for prompt in prompts]
        self._running += [_Sequence(request) for request in self._waiting]
        self._waiting = []
        self._sample(torch.cat([hidden for _, hidden in parts]))
        return self._retire(KvBatch.joined([batch for batch, _ in parts]))

    def weights_changed(self, policy_version: int) -> None:
        require_idle(len(self._waiting) + len(self._running))  # no cache outlives its request
        self.policy_version = policy_version

    def close(self) -> None:
        self._waiting, self._running, self._batch = [], [], None

    def _sample(self, hidden: torch.Tensor) -> None:
        options = [sequence.request.options for sequence in self._running]
        logits = _float32_logits(hidden, self._head)
        logprobs = logits.div_(logits.new_tensor([[option.temperature] for option in options])).log_softmax(-1)
        tokens = draw(
            truncated(logprobs, [option.top_k for option in options], [option.top_p for option in options]),
            [sequence.request.seed for sequence in self._running],
            [sequence.last_position for sequence in self._running],
        )
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        for sequence, token, logprob in zip(self._running, tokens.tolist(), chosen.tolist(), strict=True):
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)

    def _retire(self, batch: KvBatch) -> list[Response]:
        responses = [sequence.response() for sequence in self._running]
        rows = [row for row, response in enumerate(responses) if response is None]
        if 0 < len(rows) < len(responses):
            batch.keep(rows)
        self._running = [self._running[row] for row in rows]
        self._batch = batch if rows else None
        return [require_finite(response) for response in responses if response is not None]


def _decoder_over(tensors: Mapping[str, torch.Tensor], config: PreTrainedConfig) -> torch.nn.Module:
    """The model without its head, whose parameters are these very tensors."""
    embedding = tensors[EMBEDDING]
    with torch.device("meta"):  # allocates nothing and draws no random number
        decoder = AutoModel.from_config(deepcopy(config), dtype=embedding.dtype, attn_implementation="sdpa")
    own = {name.removeprefix("model."): tensor for name, tensor in tensors.items() if name != HEAD}
    decoder.load_state_dict(own, assign=True)
    # RoPE's float32 frequencies are computed, not stored, so on meta they were lost.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(embedding.device)
    return decoder.requires_grad_(False).eval()


def _float32_logits(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """The trainer's logits are float32; bfloat16 would round a logit of 20 by up to 0.06."""
    if head.is_cuda and head.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return hidden.float() @ head.float().T
