"""All that can be read and checked before any weights load, so that a mistake costs seconds."""

from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.algorithm.batching import prompts_per_step, total_steps
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.prompts import load_prompts
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.choices import choose, prompt_limit
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.summary import summary
from hybrid_grpo.resharding.files import WeightFiles
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rollout.sampler import SamplingOptions
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt
from hybrid_grpo.runtime.world import gpu_count


@dataclass(frozen=True)
class Job:
    """Picklable: a launcher prepares it once for all its ranks."""

    settings: Settings  # with everything chosen
    source: ModelSource
    files: WeightFiles
    tokenizer: PreTrainedTokenizerBase
    prompts: tuple[Prompt, ...]
    sampling: SamplingOptions
    steps: int
    folder: RunFolder
    summary: str

    @property
    def columns(self) -> set[str]:
        return {name for prompt in self.prompts for name in prompt.columns}


def prepare(asked: Settings, world_size: int, local_ranks: int) -> Job:
    gpus = gpu_count()
    if 0 < gpus < local_ranks:
        raise UserError(
            f"This node would run {local_ranks} processes on {gpus} visible GPUs. "
            f"Set NPROC_PER_NODE (or torchrun's --nproc-per-node) to {gpus}, or widen CUDA_VISIBLE_DEVICES."
        )
    source = ModelSource.open(asked.model.model)
    choices = choose(asked, source.architecture.dims, world_size, on_gpu=gpus > 0)
    settings = choices.settings
    folder = RunFolder(Path(str(settings.output.output_dir)).expanduser())
    folder.check_unused()

    tokenizer = source.load_tokenizer()
    limit = prompt_limit(settings, source.config.max_position_embeddings)
    data = load_prompts(settings.data, tokenizer, limit)
    _check_token_ids(data.prompts, source)
    # Each rank loads the rewards again. On GPUs, plugins wait until then: one may load a model, and take a GPU here.
    if not (gpus and settings.rewards.external_plugins):
        Scorer(settings.rewards).check(data.prompts)
    notices = list(choices.notices)
    if data.dropped:
        notices.append(f"Dropped {data.dropped} prompts of over {limit} tokens.")

    source.fetch_weights()
    files = WeightFiles.open(source.folder, source.architecture)
    folder.create()

    sampling, steps = settings.sampling, total_steps(settings.batch, world_size, len(data.prompts))
    longest = max(len(prompt.ids) for prompt in data.prompts)
    settings = settings.changed(
        max_length=limit,
        max_steps=steps,
        global_batch_size=prompts_per_step(settings.batch, world_size) * settings.batch.num_generations,
        vllm_max_model_len=settings.sampler.vllm_max_model_len or longest + sampling.max_completion_length,
    )
    options = SamplingOptions(
        max_tokens=sampling.max_completion_length,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),
        stop_ids=source.stop_ids(tokenizer),
    )
    text = summary(asked.batch, settings, source.architecture, world_size, gpus, len(data.prompts), notices)
    return Job(settings, source, files, tokenizer, data.prompts, options, steps, folder, text)


def _check_token_ids(prompts: tuple[Prompt, ...], source: ModelSource) -> None:
    vocab = source.architecture.dims.vocab
    if prompt := next((prompt for prompt in prompts if max(prompt.ids) >= vocab), None):
        raise UserError(
            f"--model: the tokenizer gives id {max(prompt.ids)} for {prompt.where}, but the "
            f"model has {vocab} embeddings. Use the model's own tokenizer, or resize its embeddings."
        )
