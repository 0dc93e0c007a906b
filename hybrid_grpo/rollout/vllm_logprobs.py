"""Makes vLLM report log-probabilities at the request's temperature and over the whole vocabulary.

Its `raw_logprobs` ignore the temperature, and its `processed_logprobs` are renormalised after top-k and top-p.
"""

from typing import Any

import numpy as np
import torch


def temper_raw_logprobs(sampler: Any) -> None:
    """Divide the raw logits by the temperature once the token is drawn. `sampler` is the model runner's.

    Relies on what the GPU and CPU runners' samplers have in common: `__call__` passes the logits to `self.sample`,
    which scales and truncates only a copy, and then takes the raw log-probabilities from the tensor that it passed.
    """
    sample, states = sampler.sample, sampler.sampling_states

    def sample_then_temper(
        logits: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        *args: object,
        **kwargs: object,
    ) -> object:
        drawn = sample(logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, *args, **kwargs)
        states.apply_temperature(logits, expanded_idx_mapping, idx_mapping_np)
        return drawn

    sampler.sample = sample_then_temper
