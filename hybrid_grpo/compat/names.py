"""TRL's arguments and defaults, where they differ from the flags of `hybrid-grpo train`."""

from typing import Any

DEFAULTS: dict[str, Any] = {
    "output_dir": "trainer_output",
    "tuner_type": "full",
    "per_device_train_batch_size": 8,
    "temperature": 1.0,
    "top_k": 0,
    "beta": 0.0,
    "loss_type": "dapo",
    "learning_rate": 1e-6,
    "lr_scheduler_type": "linear",
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
    "logging_steps": 10,
    "report_to": "none",
    "use_vllm": False,
}
GDPO_EPSILON = 1e-4
LARGEST_IMPORTANCE_WEIGHT = 3.0

RENAMED = {
    "mask_truncated_completions": "overlong_filter",
    "sapo_temperature_pos": "tau_pos",
    "sapo_temperature_neg": "tau_neg",
    "vllm_max_model_length": "vllm_max_model_len",
    "vllm_importance_sampling_cap": "rollout_importance_sampling_threshold",
    "vllm_importance_sampling_clip_max": "rollout_importance_sampling_threshold",
    "vllm_importance_sampling_clip_min": "rollout_importance_sampling_floor",
    "activation_checkpointing": "gradient_checkpointing",
    "train_type": "tuner_type",
}

# For each value that an argument can have, the flags that it sets.
CHOICES: dict[str, dict[Any, dict[str, Any]]] = {
    "bf16": {True: {"torch_dtype": "bfloat16"}, False: {}},
    "disable_dropout": {True: {}, False: {}},  # only an adapter has dropout
    "eval_strategy": {"no": {}, "steps": {}, "epoch": {}},
    "save_strategy": {"no": {}, "steps": {}, "epoch": {}},
    "logging_strategy": {"steps": {}, "epoch": {}},
    "multi_objective_aggregation": {"sum_then_normalize": {}, "normalize_then_sum": {}},
    "save_only_model": {True: {"save_state_limit": 0}, False: {}},
    "use_cpu": {True: {}, False: {}},
    "vllm_enable_sleep_mode": {True: {"sleep_level": 2}, False: {"sleep_level": 0}},
    "vllm_importance_sampling_correction": {True: {}, False: {}},
    "vllm_importance_sampling_mode": {
        "token_truncate": {"rollout_importance_sampling_mode": "token_truncate"},
        "token_mask": {"rollout_importance_sampling_mode": "token_mask"},
        "sequence_truncate": {"rollout_importance_sampling_mode": "sequence_product_truncate"},
        "sequence_mask": {"rollout_importance_sampling_mode": "sequence_product_mask"},
    },
}

# These can only have a value that says what happens here anyway, or None.
FIXED: dict[str, tuple[Any, ...]] = {
    "auto_find_batch_size": (False,),
    "cast_lm_head_to_fp32": (False,),
    "dataloader_drop_last": (False,),
    "do_train": (True,),
    "fp16": (False,),
    "fsdp": ("", False),
    "generation_kwargs": ({},),
    "ignore_data_skip": (False,),
    "label_smoothing_factor": (0,),
    "load_best_model_at_end": (False,),
    "logging_first_step": (True,),
    "lr_scheduler_kwargs": ({},),
    "min_p": (0,),
    "neftune_noise_alpha": (0,),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "overwrite_output_dir": (False,),
    "push_to_hub": (False,),
    "remove_unused_columns": (False,),
    "repetition_penalty": (1,),
    "save_on_each_node": (False,),
    "save_safetensors": (True,),
    "shuffle_dataset": (True,),
    "sync_ref_model": (False,),
    "top_entropy_quantile": (1,),
    "vllm_model_impl": ("vllm",),
}

# These change no result. A value other than False gets a notice with the reason.
NO_EFFECT = {
    name: reason
    for reason, names in {
        "the prompts are tokenized once, at start-up": (
            "dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor"
        ),
        "Megatron-Core runs the model, with a fused loss": (
            "activation_checkpointing_kwargs ddp_find_unused_parameters gradient_checkpointing_kwargs tf32 "
            "torch_compile torch_empty_cache_steps use_cache use_liger_kernel use_liger_loss"
        ),
        "the sampler manages its own cache": "cache_implementation use_transformers_paged",
        "eval_strategy decides whether to evaluate": "do_eval",
        "the first rank logs, to stderr and output_dir": (
            "disable_tqdm log_level log_on_each_node logging_dir num_completions_to_print"
        ),
    }.items()
    for name in names.split()
}

# Keys of model_init_kwargs that say how transformers would run the model, and not which weights it has.
IDLE_MODEL_KWARGS = ("attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache")
