"""The arguments that ms-swift 4.6's `swift rlhf` and `megatron rlhf` share, and the rules between them."""

from collections.abc import Callable
from typing import Any

from hybrid_grpo.config.peers.table import (
    Argument,
    Flags,
    Unsupported,
    as_list,
    combined,
    no_effect,
    parsed,
    renamed,
    same,
    same_except,
    table,
    translated,
    unsupported,
)
from hybrid_grpo.config.peers.training_arguments import (
    ALWAYS_SHUFFLED,
    MEGATRON_RUNS,
    NO_DATALOADER,
    NO_PENALTIES,
    OWN_LOGS,
    PART_OF_REFUSED,
    TRACKER_VARIABLES,
    TRAINING_ARGUMENTS,
)
from hybrid_grpo.config.peers.translation import Translation
from hybrid_grpo.config.peers.trl import (
    NO_ENTROPY_MASK,
    NO_OFF_POLICY_MASK,
    NO_REFERENCE_SYNC,
    NO_STRUCTURED_OUTPUTS,
    server_address,
)
from hybrid_grpo.errors import notify

ONLY_TEXT = "Prompts are text only, so a vision tower is neither run nor trained"
OTHER_ALGORITHMS = "Only other algorithms than GRPO read them"
SAMPLER_RUNS = "The planner configures vLLM, and the weights are synced in buckets of `sync_bucket_mb`"
ONLY_PLAIN_LORA = "only plain LoRA on the projections is implemented. Use --target_modules, or --tuner_type full"
NO_TEACHER = "there is no distillation from a teacher"
NO_QUANTIZATION = "the only quantization is a frozen FP8 base under LoRA. Use --quant_method fp8, or an FP8 checkpoint"
NO_SFT_LOSSES = "the only supervised loss is CHORD's cross-entropy"
OWN_TEMPLATE = "only the tokenizer's own chat template is used. Set its variables with --chat_template_kwargs"
ONE_SERVER = "there is one rollout server. Give it more GPUs with --vllm_tensor_parallel_size"
TEMPLATE_FORMATS = ("auto", "qwen3_coder", "qwen3_5", "llama3", "glm4_5", "glm4_7")  # of tool calls
OTHER_FORMATS = "tool calls are read only as Hermes' JSON or in the chat template's format. Use hermes or auto"


def _only_one(feature: str, convert: Callable[[Any], Flags]) -> Callable[[Any], Flags]:
    """Return a `convert` function for an argument that is a list in ms-swift, and one value here."""

    def convert_one(value: Any) -> Flags:
        if len(values := as_list(value)) > 1:
            raise Unsupported(feature)
        return convert(values[0]) if values else {}

    return convert_one


def _one(name: str, feature: str) -> list[Argument]:
    return translated(name, "the same flag, with one value", _only_one(feature, lambda value: {name: value}), list)


def _agent_template(name: Any) -> Flags:
    if name not in ("hermes", *TEMPLATE_FORMATS):
        raise Unsupported(OTHER_FORMATS)
    return {"agent_template": "hermes" if name == "hermes" else "auto"}


def _context_parallel(size: Any) -> Flags:
    return {} if parsed(size) == 1 else {"context_parallel_size": size}


def _inherited(names: str) -> list[Argument]:
    return [TRAINING_ARGUMENTS[name] for name in names.split()]


_MODEL = table(
    same("model torch_dtype ref_model tuner_type target_modules lora_rank lora_alpha lora_dropout use_rslora use_hf"),
    _one("adapters", "a run starts from one adapter. Merge the others with `hybrid-grpo convert`"),
    _one("ref_adapters", "the reference has one adapter. Merge the others with `hybrid-grpo convert`"),
    translated("sequence_parallel_size", "`context_parallel_size`; the batch stays the same", _context_parallel),
    no_effect("The model's `config.json` says what it is", "model_type local_repo_path", check_model=True),
    no_effect(
        MEGATRON_RUNS,
        "attn_impl experts_impl device_map max_memory lora_dtype packing packing_length packing_num_proc "
        "packing_strategy padding_free padding_side enable_npu_model_patch tuner_backend use_swift_lora",
    ),
    no_effect(
        ONLY_TEXT,
        "freeze_vit freeze_aligner vit_lr aligner_lr vit_gradient_checkpointing max_pixels norm_bbox "
        "vllm_limit_mm_per_prompt vllm_mm_processor_cache_gb",
    ),
    no_effect(
        PART_OF_REFUSED,
        "bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant hqq_axis "
        "num_labels problem_type mrl_dims",
    ),
    same_except("quant_method", NO_QUANTIZATION, "bnb", "hqq", "eetq", "quanto"),
    unsupported(NO_QUANTIZATION, quant_bits=(8, "float8")),
    unsupported(ONLY_PLAIN_LORA, "target_regex modules_to_save", lora_bias="none"),
    unsupported(
        "single parameters can't be frozen or unfrozen. Use --tuner_type lora with --target_modules",
        "freeze_parameters freeze_parameters_regex trainable_parameters trainable_parameters_regex",
        freeze_llm=False,
        freeze_parameters_ratio=0.0,
    ),
    unsupported(
        "the model is loaded as its files describe it. Save a changed copy, and give that folder",
        "init_strategy max_model_len model_kwargs new_special_tokens rope_scaling",
        model_revision=(None, "main", "master"),
        task_type="causal_lm",
    ),
)

_DATA = table(
    same(
        "dataset val_dataset split_dataset_ratio data_seed dataset_num_proc columns system max_length "
        "truncation_strategy use_chat_template"
    ),
    translated("agent_template", "`hermes`, or `auto` for " + ", ".join(TEMPLATE_FORMATS[1:]), _agent_template),
    combined("a variable in `chat_template_kwargs`", enable_thinking=bool),
    combined("nothing: the loss covers every sampled turn, and `last_round` is refused for episodes", loss_scale=str),
    no_effect(
        NO_DATALOADER,
        "download_mode group_by_length lazy_tokenize load_from_cache_file remove_unused_columns val_dataset_shuffle",
    ),
    no_effect("Every column stays visible to rewards, and a bad row is an error", "disable_auto_column_mapping strict"),
    no_effect(
        "The tokenizer's chat template renders the prompt, and a completion is trained on as it was sampled",
        "add_non_thinking_prefix disable_ignore_empty_think is_binary_loss_scale",
        template_backend="jinja",
    ),
    no_effect(PART_OF_REFUSED, "shuffle_buffer_size stopping_strategy"),
    unsupported(ALWAYS_SHUFFLED, dataset_shuffle=True, train_dataloader_shuffle=True),
    unsupported(
        "all rows are read first, and datasets are concatenated. Choose their sizes with NAME#ROWS",
        "cached_dataset cached_val_dataset interleave_prob",
        streaming=False,
    ),
    unsupported(
        "there is no registry of models and datasets. Give paths or Hugging Face ids, and --columns",
        "custom_dataset_info custom_register_path model_author model_name",
    ),
    unsupported(OWN_TEMPLATE, "preserve_thinking response_prefix template"),
)

_ROLLOUT = table(
    same(
        "max_completion_length temperature top_k top_p stop_words num_generations num_generations_eval "
        "generation_batch_size steps_per_generation use_vllm vllm_mode vllm_gpu_memory_utilization "
        "vllm_tensor_parallel_size vllm_max_model_len vllm_enforce_eager vllm_server_timeout sleep_level offload_model "
        "offload_optimizer async_generate multi_turn_scheduler max_turns completion_length_limit_scope "
        "vllm_max_num_seqs"
    ),
    _one("vllm_server_host", ONE_SERVER),
    _one("vllm_server_port", ONE_SERVER),
    translated(
        "vllm_server_base_url", "`vllm_server_host` and `vllm_server_port`", _only_one(ONE_SERVER, server_address), list
    ),
    no_effect(
        SAMPLER_RUNS,
        "move_model_batches vllm_disable_cascade_attn vllm_enable_lora vllm_enable_prefix_caching "
        "vllm_server_group_port",
    ),
    no_effect("Schedulers run in the trainer, and always get the row's columns", "vllm_server_pass_dataset"),
    no_effect("Only `swift infer` reads them", "logprobs stream top_logprobs"),
    unsupported(NO_PENALTIES, num_beams=1, repetition_penalty=1.0),
    unsupported(NO_STRUCTURED_OUTPUTS, "structured_outputs_regex"),
    unsupported("arguments can't be passed on to vLLM. Use the --vllm_* flags", "vllm_engine_kwargs"),
    unsupported(
        "ms-swift's gym environments don't run here. Write a class for --environment, or a scheduler",
        "gym_env",
        use_gym_env=False,
    ),
)

_ALGORITHM = table(
    same(
        "rlhf_type beta epsilon epsilon_high delta tau_pos tau_neg num_iterations importance_sampling_level "
        "advantage_estimator scale_rewards kl_in_reward dynamic_sample max_resample_times overlong_filter "
        "rollout_importance_sampling_mode rollout_importance_sampling_threshold reward_funcs reward_weights "
        "reward_model external_plugins cosine_min_len_value_wrong cosine_max_len_value_wrong "
        "cosine_min_len_value_correct cosine_max_len_value_correct cosine_max_len repetition_n_grams "
        "repetition_max_penalty soft_max_length soft_cache_length"
    ),
    same_except("loss_type", "that loss is not implemented. The nearest is dapo", "fipo", "real"),
    no_effect(
        OTHER_ALGORITHMS,
        "center_rewards_coefficient desirable_weight gkd_logits_topk label_smoothing lmbda rpo_alpha seq_kd sft_alpha "
        "undesirable_weight",
    ),
    no_effect(
        PART_OF_REFUSED,
        "fipo_clip_high_only fipo_clip_range fipo_decay_rate fipo_safety_threshold real_tau offload_teacher_model "
        "ref_model_mixup_alpha ref_model_sync_steps teacher_kl_coef teacher_model_revision teacher_model_type "
        "teacher_tag_key",
    ),
    unsupported(NO_TEACHER, "teacher_model teacher_model_server"),
    unsupported(NO_REFERENCE_SYNC, sync_ref_model=False),
    unsupported(NO_ENTROPY_MASK, top_entropy_quantile=1.0),
    unsupported(NO_OFF_POLICY_MASK, "off_policy_sequence_mask_delta"),
    unsupported(NO_SFT_LOSSES, enable_dft_loss=False),
    unsupported(
        "a reward model must be a sequence classifier. Call any other from a reward function",
        reward_model_plugin="default",
    ),
)

_RUN = table(
    _inherited(
        "output_dir seed num_train_epochs weight_decay adam_beta1 adam_beta2 logging_steps eval_steps save_steps "
        "save_strategy save_total_limit report_to bf16 fp16 hub_token ddp_backend ddp_timeout local_rank "
        "metric_for_best_model greater_is_better dataloader_num_workers dataloader_persistent_workers "
        "dataloader_pin_memory dataloader_prefetch_factor"
    ),
    same("log_completions"),
    renamed(swanlab_exp_name="run_name"),
    no_effect(OWN_LOGS, "enable_channel_loss log_entropy log_rollout_offpolicy_metrics wandb_log_unique_prompts"),
    no_effect(TRACKER_VARIABLES, "swanlab_project"),
    no_effect(
        "The run is written straight into `output_dir`, with a `best` link and one shard size",
        "add_version create_checkpoint_symlink max_shard_size",
    ),
    no_effect("An unknown flag is always an error", "ignore_args_error"),
    no_effect(PART_OF_REFUSED, "device_groups ray_exp_name"),
    unsupported("there is no Ray. Start the ranks with NPROC_PER_NODE, torchrun or srun", use_ray=False),
    unsupported("the command line has no callbacks. GRPOTrainer takes transformers' callbacks", "callbacks"),
    unsupported("a config file can't set environment variables. Export them in the shell", "ENV"),
    unsupported(
        "settings are not read from a checkpoint. Give them as flags, or with --config",
        load_args=False,
        load_data_args=False,
    ),
)

COMMON = table(*(part.values() for part in (_MODEL, _DATA, _ROLLOUT, _ALGORITHM, _RUN)))


class SwiftTranslation(Translation):
    """The rules between arguments that both of ms-swift's programs have."""

    def combine(self) -> None:
        if (thinking := self.choice("enable_thinking")) is not None:
            self._set_thinking(thinking)
        if (scale := self.choice("loss_scale")) is not None:
            self._check_loss_scale(scale)
        if self.choice("response_prefix") == "":  # not the same as none: it removes a template's own <think>
            self.refuse("response_prefix", OWN_TEMPLATE, show_value=False)

    def _set_thinking(self, thinking: Any) -> None:
        variables = parsed(self.flags.get("chat_template_kwargs", {}))
        if thinking not in (True, False):
            self.refuse("enable_thinking", "use true or false")
        elif isinstance(variables, dict):  # anything else is an error of --chat_template_kwargs
            if variables.get("enable_thinking", thinking) != thinking:
                self.mistakes.append("enable_thinking and chat_template_kwargs contradict each other. Give one.")
            self.flags["chat_template_kwargs"] = variables | {"enable_thinking": bool(thinking)}

    def _check_loss_scale(self, scale: Any) -> None:
        has_episodes = self.flags.get("multi_turn_scheduler") or self.flags.get("environment")
        if scale not in ("default", "last_round") or (scale == "last_round" and has_episodes):
            self.refuse("loss_scale", "the loss covers every sampled token. A scheduler can return response_loss_mask")
        elif scale == "default" and not has_episodes:
            notify("--loss_scale default trains on sampled tokens only here, never on a prompt's assistant turns.")
