"""The arguments of TRL 1.20's `GRPOConfig`, and a few of its earlier releases."""

import sys
from typing import Any
from urllib.parse import urlsplit

from hybrid_grpo.config.peers.table import (
    Flags,
    Unsupported,
    as_dict,
    chosen,
    combined,
    keys_of,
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
    NO_PENALTIES,
    OWN_LOGS,
    PART_OF_REFUSED,
    TRAINING_ARGUMENTS,
)
from hybrid_grpo.errors import notify

MODE = "rollout_importance_sampling_mode"
NO_LIMIT = sys.float_info.max
# Keys of model_init_kwargs that say how transformers would run the model, and not which weights it has.
UNUSED_MODEL_KWARGS = ("attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache")

NO_REFERENCE_SYNC = "the reference model stays fixed. Start a new run from a checkpoint to replace it"
NO_ENTROPY_MASK = "tokens can't be masked by their entropy"
NO_OFF_POLICY_MASK = f"there is no off-policy sequence masking. The nearest is {MODE} sequence_mask"
NO_STRUCTURED_OUTPUTS = "sampling can't be constrained. Reward the format instead"
NO_AUXILIARY_LOSS = "a mixture of experts is trained without an auxiliary loss"


def server_address(value: Any) -> Flags:
    """Translate a rollout server's URL."""
    try:
        url = urlsplit(str(value))
        if url.scheme == "http" and url.hostname and url.path in ("", "/"):
            return {"vllm_server_host": url.hostname, "vllm_server_port": url.port or 80}
    except ValueError:
        pass
    raise Unsupported("give one server, as http://HOST:PORT")


def _model_kwargs(value: Any) -> Flags:
    flags = {}
    for key, item in as_dict(value).items():
        if item is None or key in ("dtype", "torch_dtype") or (key, item) == ("revision", "main"):
            continue
        if key == "trust_remote_code":
            flags[key] = item
        elif key in UNUSED_MODEL_KWARGS or item == "auto":
            notify(f"model_init_kwargs[{key!r}] has no effect: Megatron-Core loads and runs the model.")
        else:
            raise Unsupported(f"{key} would change the model. Load the model yourself, and give it to GRPOTrainer")
    return flags


def _scale(value: Any) -> Flags:
    named = {True: "group", False: "none"}
    return {"scale_rewards": named[parsed(value)] if isinstance(parsed(value), bool) else value}


def _resume(value: Any) -> Flags:
    return {} if value is False else {"resume_from_checkpoint": "auto" if value is True else value}


def _turns(value: Any) -> Flags:
    return {"max_turns": calls + 1 if isinstance(calls := parsed(value), int) else value}


TRL = table(
    same(
        "trust_remote_code num_generations num_generations_eval max_completion_length ds3_gather_for_generation "
        "generation_batch_size steps_per_generation temperature top_p top_k chat_template_kwargs use_vllm vllm_mode "
        "vllm_server_host vllm_server_port vllm_server_timeout vllm_gpu_memory_utilization vllm_tensor_parallel_size "
        "beta num_iterations epsilon delta epsilon_high importance_sampling_level reward_weights "
        "entropy_coef use_bias_correction_kl log_completions max_prompt_length vllm_device"
    ),
    renamed(
        mask_truncated_completions="overlong_filter",
        sapo_temperature_pos="tau_pos",
        sapo_temperature_neg="tau_neg",
        vllm_max_model_length="vllm_max_model_len",
        vllm_importance_sampling_cap="rollout_importance_sampling_threshold",
        vllm_importance_sampling_clip_max="rollout_importance_sampling_threshold",
        vllm_importance_sampling_clip_min="rollout_importance_sampling_floor",
        train_type="tuner_type",
    ),
    same_except("loss_type", "that loss is not implemented. The nearest is dapo", "luspo", "vespo"),
    translated("scale_rewards", "the same flag; `True` is `group`, and `False` is `none`", _scale),
    translated("resume_from_checkpoint", "the same flag; `True` is `auto`", _resume),
    translated("vllm_server_base_url", "`vllm_server_host` and `vllm_server_port`", server_address),
    translated(
        "model_init_kwargs",
        "its dtype is `torch_dtype`, unless `bf16=True`; a key that would change the weights is refused",
        _model_kwargs,
        dict,
    ),
    translated(
        "generation_kwargs",
        "`stop` and `stop_strings` are `stop_words`; other keys are refused",
        keys_of(stop="stop_words", stop_strings="stop_words"),
        dict,
    ),
    chosen("vllm_enable_sleep_mode", "`sleep_level` 2 or 0", {True: {"sleep_level": 2}, False: {"sleep_level": 0}}),
    chosen(
        "vllm_importance_sampling_mode",
        f"`{MODE}`, where TRL's sequence modes are called `sequence_product_*`",
        {
            "token_truncate": {MODE: "token_truncate"},
            "token_mask": {MODE: "token_mask"},
            "sequence_truncate": {MODE: "sequence_product_truncate"},
            "sequence_mask": {MODE: "sequence_product_mask"},
        },
    ),
    chosen("vllm_importance_sampling_correction", f"`False` turns `{MODE}` off", {True: {}, False: {}}),
    chosen(
        "multi_objective_aggregation",
        "`normalize_then_sum` is `scale_rewards gdpo`, with TRL's epsilon",
        {"sum_then_normalize": {}, "normalize_then_sum": {}},
    ),
    chosen("disable_dropout", "a dropout of 0 in `peft_config`; nothing else has dropout", {True: {}, False: {}}),
    chosen("use_cpu", "nothing, and it is refused if a GPU is visible", {True: {}, False: {}}),
    translated("max_tool_calling_iterations", "`max_turns`, plus one for the answer", _turns, int),
    combined(
        "[`GRPOTrainer`](trl.md) and its callbacks read it",
        do_eval=bool,
        greater_is_better=bool,
        hub_revision=str,
        hub_token=str,
        load_best_model_at_end=bool,
        metric_for_best_model=str,
    ),
    no_effect(MEGATRON_RUNS, pad_to_multiple_of="auto", use_liger_loss=False),
    no_effect(OWN_LOGS, "num_completions_to_print", log_multimodal=True, log_unique_prompts=False),
    no_effect(
        "The sampler manages its own batches and cache",
        "cache_implementation transformers_continuous_batching_config",
        use_transformers_continuous_batching=False,
        use_transformers_paged=False,
    ),
    no_effect("The trainer and the rollout server choose a free port for the weights", vllm_group_port=51216),
    no_effect(
        PART_OF_REFUSED,
        entropy_coef_delta=0.005,
        entropy_coef_max=1.0,
        entropy_coef_min=0.0,
        entropy_target=0.2,
        ref_model_mixup_alpha=0.6,
        ref_model_sync_steps=512,
        vespo_k_neg=3.0,
        vespo_k_pos=2.0,
        vespo_lambda_neg=2.0,
        vespo_lambda_pos=3.0,
    ),
    unsupported(NO_PENALTIES, min_p=(None, 0.0), repetition_penalty=1.0),
    unsupported(NO_REFERENCE_SYNC, sync_ref_model=False),
    unsupported(NO_ENTROPY_MASK, top_entropy_quantile=1.0),
    unsupported(NO_OFF_POLICY_MASK, "off_policy_mask_threshold"),
    unsupported(NO_STRUCTURED_OUTPUTS, "vllm_structured_outputs_regex"),
    unsupported(NO_AUXILIARY_LOSS, router_aux_loss_coef=(None, 0.0)),
    unsupported("the entropy bonus has a fixed weight. Use entropy_coef", use_adaptive_entropy=False),
    unsupported("lm_head has the dtype of the other weights", cast_lm_head_to_fp32=False),
    unsupported(ALWAYS_SHUFFLED, shuffle_dataset=True),
    unsupported("vLLM runs its own model code", vllm_model_impl="vllm"),
    unsupported("completions are not uploaded. Upload completions.jsonl yourself", "log_completions_hub_repo"),
    base=TRAINING_ARGUMENTS,
)
