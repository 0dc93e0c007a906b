"""One chunk of logits in plain PyTorch."""

import torch
from torch import Tensor

from hybrid_grpo_kernels.matmul import matmul


class TorchChunk:
    """Implements `sweep.Chunk`. It holds the logits in fp32, whether or not a gradient is wanted."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, columns: Tensor, temperature: float, differentiable: bool
    ) -> None:
        self._logits = matmul(hidden, weight.T).div_(temperature)
        self._columns = columns.clamp(0, len(weight) - 1)[:, None]
        self._owned = (columns >= 0) & (columns < len(weight))
        self._temperature = temperature
        self._dtype = hidden.dtype

    def partials(self) -> Tensor:
        peak = self._logits.amax(1)
        chosen = self._logits.gather(1, self._columns)[:, 0].where(self._owned, -torch.inf)
        terms = (self._logits - peak[:, None]).exp_()
        mass = terms.sum(1)
        # Taking the logarithm again is slower than keeping the exponents, but spares a third copy of the chunk.
        moment = terms.xlogy_(terms).sum(1)
        return torch.stack([peak, mass, moment, chosen])

    def logits_grad(self, log_normalizer: Tensor, logprobs_grad: Tensor) -> Tensor:
        grad = self._logits.sub_(log_normalizer[:, None]).exp_()
        grad.scatter_add_(1, self._columns, -self._owned[:, None].float())
        return grad.mul_(logprobs_grad[:, None] / -self._temperature).to(self._dtype)
