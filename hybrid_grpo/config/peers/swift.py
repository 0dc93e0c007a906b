"""The arguments of ms-swift 4.6's `swift rlhf`, which `hybrid-grpo train` takes."""

from hybrid_grpo.config.peers.swift_common import (
    COMMON,
    NO_QUANTIZATION,
    NO_TEACHER,
    ONLY_PLAIN_LORA,
    OTHER_ALGORITHMS,
    SAMPLER_RUNS,
    SwiftTranslation,
)
from hybrid_grpo.config.peers.table import combined, no_effect, same, table, unsupported
from hybrid_grpo.config.peers.training_arguments import (
    MEGATRON_RUNS,
    MEGATRON_SPLITS,
    NO_PENALTIES,
    ONLY_ADAMW,
    OWN_LOGS,
    PART_OF_REFUSED,
    TRACKER_VARIABLES,
    TRAINING_ARGUMENTS,
)
from hybrid_grpo.config.peers.trl import NO_AUXILIARY_LOSS

SWIFT = table(
    same(
        "chord_sft_dataset chord_sft_per_device_train_batch_size chord_enable_phi_function chord_mu_warmup_steps "
        "chord_mu_decay_steps chord_mu_peak chord_mu_valley ds3_gather_for_generation"
    ),
    combined("`max_completion_length`, which it overrides", max_new_tokens=int, response_length=int),
    no_effect(MEGATRON_RUNS, "use_logits_to_keep"),
    no_effect(MEGATRON_SPLITS, "deepspeed_autotp_size zero_hpz_partition_size"),
    no_effect(
        SAMPLER_RUNS,
        "enable_flattened_weight_sync vllm_disable_custom_all_reduce vllm_enable_expert_parallel vllm_max_lora_rank "
        "vllm_speculative_config vllm_use_async_engine",
        vllm_data_parallel_size=1,
        vllm_pipeline_parallel_size=1,
    ),
    no_effect(OWN_LOGS, "acc_strategy"),
    no_effect(
        TRACKER_VARIABLES,
        "swanlab_email_language swanlab_notification_method swanlab_receiver_email swanlab_secret "
        "swanlab_sender_email swanlab_smtp_port swanlab_smtp_server swanlab_token swanlab_webhook_url "
        "swanlab_workspace",
    ),
    no_effect("The model's `config.json` says what it is", "ref_model_type reward_model_type"),
    no_effect("Checkpoints are always safetensors, written by the ranks", "use_flash_ckpt", safe_serialization=True),
    no_effect(
        OTHER_ALGORITHMS,
        "cliprange cliprange_value cpo_alpha discopop_tau eval_metric gamma generation_config generation_max_length "
        "generation_num_beams kl_coef lam ld_alpha local_rollout_forward_batch_size loss_weights missing_eos_penalty "
        "num_mini_batches num_ppo_epochs num_sample_generations predict_with_generate simpo_gamma sortish_sampler "
        "vf_coef whiten_rewards",
    ),
    no_effect(
        PART_OF_REFUSED,
        "adalora_beta1 adalora_beta2 adalora_deltaT adalora_init_r adalora_orth_reg_weight adalora_target_r "
        "adalora_tfinal adalora_tinit adapter_act adapter_length boft_block_num boft_block_size boft_dropout "
        "boft_n_butterfly_factor eval_dataset eval_dataset_args eval_generation_config eval_limit extra_eval_args "
        "fourier_n_frequency fourier_scaling galore_cos_threshold galore_gamma_proj galore_optim_per_parameter "
        "galore_proj_bits galore_proj_group_size galore_proj_quant galore_proj_type galore_quantization "
        "galore_queue_size galore_rank galore_scale galore_target_modules galore_update_proj_gap "
        "galore_with_embedding lisa_step_interval llamapro_num_groups llamapro_num_new_blocks lora_ga_batch_size "
        "lora_ga_direction lora_ga_iters lora_ga_max_length lora_ga_scale lora_ga_stable_gamma reft_args "
        "reft_intervention_type reft_layer_key reft_layers reft_rank rlsd_lambda rlsd_lambda_decay_steps "
        "rlsd_lambda_warmup_steps rlsd_negative_only rlsd_reweight_clip_range sdar_gate_beta teacher_adapters "
        "teacher_deepspeed vera_d_initial vera_dropout vera_projection_prng_key vera_rank",
    ),
    unsupported(ONLY_PLAIN_LORA, "lorap_lr_ratio target_parameters", init_weights=True, use_dora=False),
    unsupported(ONLY_ADAMW, lisa_activated_layers=0, optimizer="default", use_galore=False),
    unsupported(NO_TEACHER, "advantage_reweight", sdar_loss_coef=0.0),
    unsupported(NO_PENALTIES, min_p=0.0),
    unsupported(NO_AUXILIARY_LOSS, router_aux_loss_coef=0.0),
    unsupported(NO_QUANTIZATION, "vllm_quantization"),
    unsupported("rewards always get the whole completion. Cut the reasoning off there", "vllm_reasoning_parser"),
    unsupported(
        "a reward or reference model is loaded as it is. Save a changed copy, and give that folder",
        "reward_adapters reward_template",
        ref_model_revision=(None, "main", "master"),
        reward_model_revision=(None, "main", "master"),
    ),
    unsupported("there is no EvalScope. Use --val_dataset", eval_use_evalscope=False),
    unsupported("there is no early stopping. Use --max_steps or --num_train_epochs", "early_stop_interval max_epochs"),
    unsupported("a resume restores everything. Give the checkpoint as --model or --adapters", resume_only_model=False),
    unsupported("SwanLab takes its mode from its own variable. Set SWANLAB_MODE", swanlab_mode="cloud"),
    base={**TRAINING_ARGUMENTS, **COMMON},
)


class Swift(SwiftTranslation):
    """The flags that the arguments of `swift rlhf` stand for. Its defaults are ours."""

    rows = SWIFT

    def combine(self) -> None:
        super().combine()
        for name in ("max_new_tokens", "response_length"):
            if self.choice(name) is not None:
                self.override("max_completion_length", name)
