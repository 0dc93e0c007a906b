"""Every setting of a run. A field's name is its flag, and each part of the trainer takes one group.

None means "chosen for you": planning fills it in before a run starts.
"""

from typing import Any

from hybrid_grpo.config.algorithm import BatchSettings, LossSettings, OptimizerSettings, SamplingSettings
from hybrid_grpo.config.checkpoints import CheckpointSettings
from hybrid_grpo.config.compatibility import CompatibilitySettings
from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.config.engines import HardwareSettings, MemorySettings, ParallelSettings, SamplerSettings
from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.config.evaluation import EvaluationSchedule, EvaluationSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.health import HealthSettings
from hybrid_grpo.config.model import ModelSettings
from hybrid_grpo.config.output import OutputSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.config.server import ServerSettings


class Settings(SettingsGroup):
    model: ModelSettings
    data: DataSettings
    rewards: RewardSettings
    batch: BatchSettings
    sampling: SamplingSettings
    sampler: SamplerSettings
    server: ServerSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    memory: MemorySettings
    hardware: HardwareSettings
    output: OutputSettings
    checkpoints: CheckpointSettings
    health: HealthSettings
    evaluation: EvaluationSettings
    eval_schedule: EvaluationSchedule
    compatibility: CompatibilitySettings
    episodes: EpisodeSettings

    @property
    def completion_tokens(self) -> int:
        """The most that follow a prompt: a completion, or a whole episode."""
        return self.episodes.length(self.sampling.max_completion_length)

    def changed(self, **values: Any) -> "Settings":
        """A copy with some flags set anew. Each group's `model_fields_set` still tells which were left out."""
        given = self.model_dump(exclude_unset=True).values()
        return Settings.from_flat({name: value for group in given for name, value in group.items()} | values)

    @classmethod
    def groups(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> "Settings":
        groups = cls.groups()
        owners = {flag: name for name, group in groups.items() for flag in group.model_fields}
        nested: dict[str, dict[str, Any]] = {name: {} for name in groups}
        for flag, value in values.items():
            nested[owners[flag]][flag] = value
        return cls.model_validate(nested)
