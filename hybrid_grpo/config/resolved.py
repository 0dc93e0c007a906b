"""The settings after `planning.resolve`, which the trainer and the sampler take.

Each class has the same flags as its base class, but those listed here are no longer optional. A flag that is still
None means that its feature is off, or that a rollout server decides its value.
"""

from typing import Literal

from hybrid_grpo.config.algorithm import BatchSettings, EvaluationSettings, LossSettings, OptimizerSettings
from hybrid_grpo.config.commands import EvalSettings, RolloutSettings
from hybrid_grpo.config.engines import MemorySettings, ParallelSettings, SamplerSettings
from hybrid_grpo.config.inputs import DataSettings, ModelSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.config.settings import OutputSettings, Settings


class ResolvedModel(ModelSettings):
    torch_dtype: Literal["bfloat16", "float32"]


class ResolvedData(DataSettings):
    max_length: int


class ResolvedRewards(RewardSettings):
    reward_weights: tuple[float, ...]


class ResolvedBatch(BatchSettings):
    global_batch_size: int
    generation_batch_size: int
    max_steps: int


class ResolvedSampler(SamplerSettings):
    use_vllm: bool


class ResolvedLoss(LossSettings):
    scale_rewards: Literal["group", "batch", "none", "gdpo"]
    kl_in_reward: bool


class ResolvedOptimizer(OptimizerSettings):
    learning_rate: float


class ResolvedParallel(ParallelSettings):
    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    context_parallel_size: int
    expert_model_parallel_size: int
    sequence_parallel: bool
    gradient_checkpointing: bool
    micro_batch_tokens: int


class ResolvedMemory(MemorySettings):
    sleep_level: int
    offload_model: bool
    offload_optimizer: bool


class ResolvedOutput(OutputSettings):
    output_dir: str
    logging_steps: int
    save_steps: int


class ResolvedEvaluation(EvaluationSettings):
    """Only a job that evaluates has these values, so a training job keeps this group in its `Validation`."""

    num_generations_eval: int
    eval_temperature: float


class ResolvedSettings(Settings):
    """The settings of a training run, as in its args.json."""

    model: ResolvedModel
    data: ResolvedData
    rewards: ResolvedRewards
    batch: ResolvedBatch
    sampler: ResolvedSampler
    loss: ResolvedLoss
    optimizer: ResolvedOptimizer
    parallel: ResolvedParallel
    memory: ResolvedMemory
    output: ResolvedOutput


class ResolvedEvalSettings(EvalSettings):
    """The settings of `hybrid-grpo eval`."""

    torch_dtype: Literal["bfloat16", "float32"]
    evaluation: ResolvedEvaluation
    sampler: ResolvedSampler


class ResolvedRolloutSettings(RolloutSettings):
    """The settings of a rollout server, without its API key."""

    torch_dtype: Literal["bfloat16", "float32"]
    sampler: ResolvedSampler
