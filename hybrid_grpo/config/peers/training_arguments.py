"""transformers' `TrainingArguments`, which both `swift rlhf` and TRL's `GRPOConfig` inherit."""

from typing import Any, get_args

from hybrid_grpo.config.peers.table import (
    Flags,
    Unsupported,
    as_dict,
    as_list,
    chosen,
    keys_of,
    no_effect,
    parsed,
    renamed,
    same,
    table,
    translated,
    unsupported,
)
from hybrid_grpo.config.settings import OutputSettings
from hybrid_grpo.errors import notify

# Sentences that several tables use.
NO_DATALOADER = "The prompts are tokenized once, at start-up, and there is no data loader"
MEGATRON_RUNS = "Megatron-Core runs the model on packed sequences, with a fused loss"
MEGATRON_SPLITS = "Megatron-Core splits the model and reduces the gradients, in the planned layout"
OWN_LOGS = "The first rank logs a fixed set of metrics, to stderr and the run's folder"
TRACKER_VARIABLES = "Trackers take their settings from their own environment variables, such as `WANDB_PROJECT`"
PART_OF_REFUSED = "They belong to a feature that is not supported, and that another argument turns on"
ONLY_ADAMW = "the only optimizer is AdamW, with float32 state"
NO_FLOAT16 = "there is no float16 training. Use bfloat16"
NO_PENALTIES = "the only sampling options are temperature, top_p and top_k"
ALWAYS_SHUFFLED = "the prompts are always shuffled"
NO_TOKEN = "a token is not taken as an argument. Set HF_TOKEN"
BEST = "the `best` link in the run's folder leads to the checkpoint with the highest evaluation reward. Use that"

OUR_TRACKERS = get_args(get_args(OutputSettings.model_fields["report_to"].annotation)[0])
OTHER_TRACKERS = "azure_ml clearml codecarbon comet_ml dagshub dvclive flyte kubeflow mlflow neptune".split()  # noqa: SIM905


def _trackers(value: Any) -> Flags:
    names = as_list(value)
    if names == ["all"]:
        return {"report_to": [name for name in OUR_TRACKERS if name != "none"]}
    if lacking := [name for name in names if name in OTHER_TRACKERS]:
        notify(f"There is no tracker for {', '.join(lacking)} here. The metrics are in logging.jsonl.")
    return {"report_to": [name for name in names if name not in lacking]}


def _warmup(value: Any) -> Flags:
    steps = parsed(value)
    return {"warmup_ratio" if isinstance(steps, float) and 0 < steps < 1 else "warmup_steps": value}


def _accelerator(value: Any) -> Flags:
    if as_dict(value).get("split_batches"):
        raise Unsupported("split_batches would change what the batch size counts. Divide the batch size instead")
    return {}


REPORT_TO = translated("report_to", "the same flag; a tracker that we lack gives a notice", _trackers, list)

TRAINING_ARGUMENTS = table(
    same(
        "output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type "
        "weight_decay adam_beta1 adam_beta2 adam_epsilon gradient_accumulation_steps max_grad_norm "
        "gradient_checkpointing logging_strategy logging_steps run_name eval_strategy eval_steps eval_on_start "
        "per_device_eval_batch_size save_strategy save_steps save_total_limit push_to_hub hub_private_repo "
        "hub_model_id seed data_seed ddp_timeout deepspeed resume_from_checkpoint"
    ),
    REPORT_TO,
    renamed(activation_checkpointing="gradient_checkpointing"),
    translated("warmup_ratio", "the same flag", lambda ratio: {"warmup_ratio": ratio} if parsed(ratio) else {}, float),
    translated("warmup_steps", "the same flag, or `warmup_ratio` if it is below 1", _warmup, float),
    translated(
        "lr_scheduler_kwargs", "`min_lr` and `min_lr_rate`", keys_of(min_lr="min_lr", min_lr_rate="min_lr_rate"), dict
    ),
    translated("accelerator_config", "nothing, but `split_batches` is refused", _accelerator, dict),
    chosen("bf16", "`torch_dtype bfloat16`", {True: {"torch_dtype": "bfloat16"}, False: {}}),
    chosen("save_only_model", "`save_state_limit 0`", {True: {"save_state_limit": 0}, False: {}}),
    no_effect(
        NO_DATALOADER,
        "dataloader_multiprocessing_context dataloader_prefetch_factor label_names",
        dataloader_drop_last=False,
        dataloader_in_order=True,
        dataloader_num_workers=0,
        dataloader_persistent_workers=False,
        dataloader_pin_memory=True,
        length_column_name="length",
        remove_unused_columns=False,
    ),
    no_effect(
        MEGATRON_RUNS,
        "torch_compile_backend torch_compile_mode torch_empty_cache_steps liger_kernel_config "
        "activation_checkpointing_kwargs gradient_checkpointing_kwargs",
        average_tokens_across_devices=True,
        tf32=(None, False),
        torch_compile=False,
        use_cache=False,
        use_liger_kernel=False,
    ),
    no_effect(
        MEGATRON_SPLITS,
        "ddp_backend ddp_bucket_cap_mb fsdp fsdp_config parallelism_config",
        ddp_broadcast_buffers=(None, False),
        ddp_find_unused_parameters=(None, False),
        ddp_static_graph=(None, False),
        local_rank=-1,
    ),
    no_effect(
        OWN_LOGS,
        "debug logging_dir",
        disable_tqdm=(None, False),
        include_num_input_tokens_seen="no",
        log_level="passive",
        log_level_replica="warning",
        log_on_each_node=True,
        logging_first_step=(False, True),
        logging_nan_inf_filter=True,
        skip_memory_metrics=True,
    ),
    no_effect(TRACKER_VARIABLES, "trackio_bucket_id trackio_space_id trackio_static_space_id", project="huggingface"),
    no_effect(
        "Evaluation samples and scores completions, when `eval_strategy` says so",
        "eval_accumulation_steps",
        batch_eval_metrics=False,
        bf16_full_eval=False,
        do_eval=False,
        do_predict=False,
        do_train=(False, True),
        eval_do_concat_batches=True,
        eval_use_gather_object=False,
        include_for_metrics=[],
        prediction_loss_only=False,
    ),
    no_effect(
        "Checkpoints are safetensors, a stop signal always saves one, and an earlier run is never overwritten",
        enable_jit_checkpoint=False,
        overwrite_output_dir=False,
        save_safetensors=True,
    ),
    no_effect(
        "`push_to_hub` uploads the trained model, at the end", hub_always_push=False, hub_strategy=("every_save", "end")
    ),
    unsupported(ONLY_ADAMW, "optim_args optim_target_modules", optim=("adamw_torch_fused", "adamw_torch")),
    unsupported(NO_FLOAT16, fp16=False, fp16_full_eval=False),
    unsupported(NO_TOKEN, "hub_token"),
    unsupported("only the main branch is pushed to. Upload the checkpoint yourself", hub_revision=(None, "main")),
    unsupported(
        BEST,
        load_best_model_at_end=False,
        metric_for_best_model=(None, "reward", "eval_reward"),
        greater_is_better=(None, True),
    ),
    unsupported("there is no NEFTune or label smoothing", neftune_noise_alpha=(None, 0.0), label_smoothing_factor=0.0),
    unsupported("the planner chooses a micro-batch that fits. Leave it out", auto_find_batch_size=False),
    unsupported("evaluation starts at the first interval. Raise eval_steps", eval_delay=0.0),
    unsupported("checkpoints need one folder that all nodes share", save_on_each_node=False),
    unsupported(
        "a resumed run continues in its data, with new callbacks. To start over, give the checkpoint as the model",
        ignore_data_skip=False,
        restore_callback_states_from_checkpoint=False,
    ),
    unsupported("deterministic GPU kernels can't be forced. Use seed", full_determinism=False),
    unsupported(ALWAYS_SHUFFLED, train_sampling_strategy="random"),
    unsupported("a GPU can't be hidden from inside. Set CUDA_VISIBLE_DEVICES=-1", use_cpu=False),
)
