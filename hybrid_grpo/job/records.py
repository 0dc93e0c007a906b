"""A job, as the ranks get it."""

from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.checkpoint.continuity import Changes, claim_folder
from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.resume import Start
from hybrid_grpo.config.evaluation import EvaluationSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.sources import Table, Tables
from hybrid_grpo.data.stored import Stored
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.origins import Origins
from hybrid_grpo.rewards.reward import RewardContext
from hybrid_grpo.rollout.episodes.rules import Episodes
from hybrid_grpo.rollout.sampler import SamplingOptions
from hybrid_grpo.runtime.records import Demonstration, Prompt


@dataclass(frozen=True)
class InMemory:
    """What a Python caller has loaded already."""

    train: Table | None = None
    validation: Tables | None = None
    tokenizer: PreTrainedTokenizerBase | None = None  # in place of the model's own
    rewards: RewardContext = field(default_factory=RewardContext)  # the run fills in its flags, columns and device


@dataclass(frozen=True)
class Validation:
    """The rows of an evaluation, and how they are sampled and judged."""

    prompts: Stored[Prompt]
    settings: EvaluationSettings  # with everything chosen
    sampling: SamplingOptions
    seed: int
    at_once: int  # completions that a sampler is given at a time
    tokenizer: PreTrainedTokenizerBase
    episodes: Episodes | None


@dataclass(frozen=True)
class CheckedJob:
    """All that a dry run finds out."""

    settings: Settings  # with everything chosen
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    prompts: Stored[Prompt]
    demonstrations: Stored[Demonstration]  # CHORD's
    validation: Validation | None
    sampling: SamplingOptions
    episodes: Episodes | None
    steps: int
    folder: RunFolder
    reference: ModelSource | None  # --ref_model
    start: Start
    record: RunRecord  # for its checkpoints, with the progress that it starts from
    changes: Changes  # since the checkpoint that it starts from
    summary: str

    @property
    def every_prompt(self) -> Stored[Prompt]:
        return self.prompts + self.validation.prompts if self.validation else self.prompts

    @property
    def columns(self) -> set[str]:
        return self.every_prompt.columns


@dataclass(frozen=True)
class Job(CheckedJob):
    """Picklable: a launcher prepares it once for all its ranks."""

    origins: Origins
    rewards: RewardContext  # as it was given, and with the hub commits

    def claim_folder(self) -> None:
        claim_folder(self.folder, self.start, self.record.args, self.changes)
