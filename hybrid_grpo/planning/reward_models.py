"""Estimates the memory of the --reward_model classifiers, which run on the first rank of each sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from hybrid_grpo.errors import UserError, first_line, remote_code_fix

TOKENS_PER_PASS = 16384  # padding included, and at least one text


@dataclass(frozen=True)
class RewardModels:
    """The size of all reward models together. It is counted in elements, since they use the run's dtype."""

    parameters: int = 0
    token_activations: int = 0  # of the widest model's layer

    @classmethod
    def sized(
        cls, names: Sequence[str], trust_remote_code: bool = False, hub_commits: Mapping[str, str] | None = None
    ) -> "RewardModels":
        """Return the total size of the named models."""
        sizes = [_measure(name, trust_remote_code, (hub_commits or {}).get(name)) for name in names]
        return cls(sum(one.parameters for one in sizes), max((one.token_activations for one in sizes), default=0))

    def scoring(self, sequence_tokens: int) -> int:
        """Return the number of activation values in one forward pass."""
        return max(TOKENS_PER_PASS, sequence_tokens) * self.token_activations


def _measure(name: str, trusted: bool, commit: str | None) -> RewardModels:
    """Return one model's size from its config.json alone, by building it on the meta device."""
    folder = Path(name).expanduser()
    try:
        config = transformers.AutoConfig.from_pretrained(
            folder if folder.is_dir() else name, revision=commit, trust_remote_code=trusted
        )
        with torch.device("meta"):
            model = transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=trusted)
    except Exception as error:  # transformers passes on the errors of the hub client and of its validators
        fix = remote_code_fix(error) or "Give the folder that holds its config.json, or a hub id."
        raise UserError(f"--reward_model {name} can't be sized ({first_line(error)}). {fix}") from error
    text = config.get_text_config()
    inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    return RewardModels(model.num_parameters(), 4 * text.hidden_size + 3 * inner)
