"""The trial run: a short `train` job on random weights, set up so that transformers can repeat it."""

import json
import random
import shutil
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from hybrid_grpo.config.commands import DoctorSettings
from hybrid_grpo.config.engines import ParallelDims
from hybrid_grpo.config.flags import flags_of, validated
from hybrid_grpo.config.inputs import ModelSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.doctor import reward
from hybrid_grpo.doctor.checks import CheckResult
from hybrid_grpo.doctor.comparison import COMPARED_STEPS
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.models.config import describe, read_json_object
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.models.tiny import TOWERS, tiny_config
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.planner import Plan, plan_run
from hybrid_grpo.planning.resolve import resolve_without_data

GRADIENT_NORM = 1e-3  # every gradient is clipped to this, so the learning rate alone sets an update's norm
# An update's norm over the square root of the hidden size. At any width, it moves the log-probabilities of the next
# step's tokens by many times bfloat16's error, so a sampler that misses the update is found.
UPDATE_SIZES = {"lora": 0.5, "full": 0.1}
FLAGS = {
    "max_steps": COMPARED_STEPS,
    # With an epsilon of 1, Adam's update is proportional to the gradient, and not to its sign.
    "adam_epsilon": 1,
    "max_grad_norm": GRADIENT_NORM,
    "lr_scheduler_type": "constant",
    "weight_decay": 0,
    "loss_type": "grpo",
    "temperature": 0.7,
    "beta": 0.3,
    "num_generations": 4,
    "max_completion_length": 8,
    "use_chat_template": False,
    "reward_funcs": [reward.spread.__name__],
    "log_completions": True,
    "logging_steps": 1,
    "save_steps": 1,
    "report_to": ["none"],
}

MIN_LAYERS = 2
# What the trial takes from a recipe, besides the layout.
KEPT = (
    *("torch_dtype", "tuner_type", "lora_rank", "lora_alpha", "target_modules", "transformer_impl", "loss_backend"),
    *("use_rslora", "use_vllm", "vllm_enforce_eager", "router_replay", "sync_bucket_mb"),
)
# The plan's choices that follow from the real batch and its lengths.
SIZES = ("micro_batch_tokens", "vllm_kv_cache_gb", "vllm_gpu_memory_utilization", "vllm_max_num_seqs")


@dataclass(frozen=True)
class Trial:
    """The files of a trial. `hybrid-grpo train --config` runs its `flags_file`."""

    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def run(self) -> Path:
        return self.folder / "run"

    @property
    def flags_file(self) -> Path:
        return self.folder / "flags.json"

    def read_flags(self) -> dict[str, Any]:
        return json.loads(self.flags_file.read_text())

    def full_tuning_flags(self) -> dict[str, Any]:
        """Return the flags of the same job with all weights trained."""
        flags = self.read_flags() | {"tuner_type": "full"}
        return flags | {"learning_rate": _learning_rate(flags, ModelSource.open(str(self.model)).spec.hidden)}

    def write_job(self, hidden: int, groups: int, prompt_lengths: Sequence[int], changes: Mapping[str, Any]) -> None:
        """Write the prompts, the reward and the flags.

        A step has `groups` prompts, which cycle through these lengths.
        """
        flags: dict[str, Any] = {**FLAGS, **changes}
        letters, prompts = random.Random(0), self.folder / "prompts.jsonl"
        lengths = (prompt_lengths[row % len(prompt_lengths)] for row in range(groups * flags["max_steps"]))
        rows = ({"prompt": "".join(letters.choices(string.ascii_letters, k=length))} for length in lengths)
        prompts.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        # A plugin's folder joins the import path, where this package's kernels.py would shadow Hugging Face's.
        flags["external_plugins"] = [str(shutil.copyfile(reward.__file__, self.folder / "trial_reward.py"))]
        flags |= {"model": str(self.model), "dataset": [str(prompts)], "output_dir": str(self.run)}
        flags |= {
            "global_batch_size": groups * flags["num_generations"],
            "learning_rate": _learning_rate(flags, hidden),
        }
        self.flags_file.write_text(json.dumps(flags, indent=2))


def _learning_rate(flags: Mapping[str, Any], hidden: int) -> float:
    """Return the learning rate that gives an update of the size in UPDATE_SIZES."""
    model = ModelSettings(**{name: flags[name] for name in ModelSettings.model_fields if name in flags})
    scale = model.lora_scale if model.tuner_type == "lora" else 1
    return UPDATE_SIZES[model.tuner_type] * hidden**0.5 / scale / GRADIENT_NORM


@dataclass(frozen=True)
class Choice:
    """The model and the flags that were chosen for a trial."""

    config: dict[str, Any]  # the trial model's config.json
    flags: dict[str, Any]
    findings: list[CheckResult]


def choose_default(settings: DoctorSettings, local_ranks: int) -> Choice:
    """Return the README's job on a tiny model.

    In float32 it trains all weights, since vLLM's LoRA kernels need 16 bits.
    """
    has_vllm, dtype = find_spec("vllm") is not None, settings.torch_dtype or "bfloat16"
    tp_size = 2 if has_vllm and local_ranks % 2 == 0 else 1
    flags: dict[str, Any] = {
        "torch_dtype": dtype,
        "tuner_type": settings.tuner_type or ("lora" if dtype == "bfloat16" else "full"),
        "tensor_model_parallel_size": tp_size,
        "pipeline_model_parallel_size": 1,
        "sequence_parallel": tp_size > 1,
        "gradient_checkpointing": True,
        "use_vllm": has_vllm,
    }
    if has_vllm:
        flags |= {"vllm_tensor_parallel_size": tp_size, "vllm_kv_cache_gb": 0.05, "sleep_level": 1}
        flags["vllm_enforce_eager"] = settings.vllm_enforce_eager
    config = tiny_config("qwen2", hidden_size=256, num_attention_heads=4, num_key_value_heads=2)  # heads of 64
    findings = [CheckResult(f"a tiny Qwen2 with {config.num_hidden_layers} layers and random weights")]
    if settings.recipe.values:
        findings.append(CheckResult("--config names no model, so its layout is not tried. Add --model", "note"))
    return Choice(config.to_dict(), flags, findings)


def choose_for_recipe(settings: DoctorSettings, ranks: int, local_ranks: int) -> Choice:
    """Plan the full model for these ranks, as `train` would, and return that layout with a few of its layers."""
    asked = _read_recipe(settings)
    source = ModelSource.open(asked.model.model).quantized(asked.model.quant_method)
    layers, findings = len(source.spec.layers), []
    kept = {name: value for name, value in asked.flat().items() if name in KEPT}
    try:
        plan = _plan(asked, source, source.spec, Cluster.of(asked.hardware, ranks, local_ranks, dry_run=False))
        whose = f"the layout planned for all {layers} layers and prompts of {plan.work.prompt_tokens:,} tokens"
    except UserError as error:
        # Only the shape can still be tried. If the mistake was not the layout or the size, it is raised again here.
        minimal = Settings.from_flat(kept | {"model": source.name, "reward_funcs": ["format"]})
        minimal = minimal.changed(max_completion_length=1, max_length=1)
        small_architecture = describe(AutoConfig.for_model(**_with_layers(source, MIN_LAYERS)))
        plan = _plan(
            minimal, source, small_architecture, Cluster.of(minimal.hardware, ranks, local_ranks, dry_run=False)
        )
        whose = "a layout that these ranks allow, which is not the recipe's"
        text = f"the recipe can't run on {ranks} {'ranks' if ranks > 1 else 'rank'} here: {error}"
        fix = "Start doctor on as many GPUs and nodes as will train, or change the recipe."
        findings.append(CheckResult(text, "FAILED", fix, blocks=False))
    if plan.settings.sampler.uses_server:
        findings.append(
            CheckResult("the recipe's server is not tried: vLLM runs in the trainer's ranks instead", "note")
        )
    flags = kept | {name: value for name, value in plan.flags.items() if name not in SIZES}
    flags["torch_dtype"] = plan.settings.model.torch_dtype
    if quantization := source.spec.quantization:
        flags["quant_method"] = "fp8"
        if quantization.in_blocks:
            findings.append(CheckResult("the random weights have FP8 scales by row, not by block", "note"))
    if not asked.loss.beta:
        flags["beta"] = 0
    if asked.model.tuner_type == "full":  # a checkpoint takes 14 bytes per weight
        flags["save_steps"] = COMPARED_STEPS
    tried = min(layers, max(MIN_LAYERS, ParallelDims.given(plan.settings.parallel).pp))
    text = f"{source.name}'s shape with {tried} layers and random weights, on {whose}"
    return Choice(_with_layers(source, tried), flags, [*findings, CheckResult(text)])


def _read_recipe(settings: DoctorSettings) -> Settings:
    """Return the recipe's settings, with vLLM as the default sampler even on a CPU."""
    own = {
        "model": settings.model,
        "torch_dtype": settings.torch_dtype,
        "tuner_type": settings.tuner_type or "lora",
        "vllm_enforce_eager": settings.vllm_enforce_eager,
    }
    values: Mapping[str, Any] = settings.recipe.values
    if not values.get("reward_funcs") and not values.get("reward_model"):  # they may come with train's command
        values = {**values, "reward_funcs": ["format"], "reward_weights": [1]}
    labels = {flag.name: f"--{flag.name}" for flag in flags_of(Settings)} | settings.recipe.labels
    asked = validated(Settings, {**values, **own}, labels)
    use_vllm = asked.compatibility.use_vllm(asked.sampler.use_vllm)
    return asked.changed(use_vllm=find_spec("vllm") is not None if use_vllm is None else use_vllm)


def _plan(asked: Settings, source: ModelSource, spec: ModelSpec, cluster: Cluster) -> Plan:
    positions = source.config.max_position_embeddings
    with collect_notices():  # these are for `train` to show
        settings, prompt_tokens = resolve_without_data(asked, spec, positions, cluster)
    return plan_run(settings, spec, cluster, prompt_tokens)


def _with_layers(source: ModelSource, layers: int) -> dict[str, Any]:
    """Return the model's config.json with at most that many layers, a tiny vision tower, and no custom code or FP8.

    The model's kinds of layer take turns, so that even two layers have both kinds.
    """
    values, layers = read_json_object(source.folder / "config.json"), min(layers, len(source.spec.layers))
    values.pop("auto_map", None)
    text = values["text_config"] if source.spec.is_multimodal else values
    text["num_hidden_layers"] = layers
    for part in (values, text):
        part.pop("quantization_config", None)
    for name in ("layer_types", "no_rope_layers"):
        if kinds := getattr(source.config, name, None):
            text[name] = list(islice(cycle(dict.fromkeys(kinds)), layers))
    if getattr(source.config, "first_k_dense_replace", 0):
        text["first_k_dense_replace"] = 1
    if source.spec.is_multimodal:
        values["vision_config"] = TOWERS[values["model_type"]]
    return values
