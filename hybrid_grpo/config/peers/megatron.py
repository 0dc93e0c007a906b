"""The arguments of ms-swift 4.6's `megatron rlhf` (Megatron-SWIFT), which `hybrid-grpo megatron rlhf` takes."""

from pathlib import PurePath
from typing import Any, ClassVar

from hybrid_grpo.config.peers.swift_common import (
    COMMON,
    NO_QUANTIZATION,
    ONLY_TEXT,
    OTHER_ALGORITHMS,
    SAMPLER_RUNS,
    SwiftTranslation,
)
from hybrid_grpo.config.peers.table import (
    Flags,
    Unsupported,
    chosen,
    combined,
    no_effect,
    parsed,
    renamed,
    same,
    table,
    translated,
    unsupported,
)
from hybrid_grpo.config.peers.training_arguments import (
    MEGATRON_SPLITS,
    ONLY_ADAMW,
    OWN_LOGS,
    PART_OF_REFUSED,
    TRACKER_VARIABLES,
)
from hybrid_grpo.config.peers.trl import NO_AUXILIARY_LOSS
from hybrid_grpo.errors import notify

LORA_DROPOUT = 0.05
SCHEDULES = "the learning rate rises from 0, and then is constant, or falls linearly or as a cosine until the last step"


def _eval_iters(value: Any) -> Flags:
    if parsed(value) not in (-1, 0):
        raise Unsupported("an evaluation covers all its rows. Limit them with --val_dataset NAME#ROWS")
    return {} if parsed(value) else {"eval_strategy": "no"}


MEGATRON = table(
    same(
        "global_batch_size min_lr tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size "
        "expert_model_parallel_size sequence_parallel tp_comm_overlap"
    ),
    renamed(
        adam_eps="adam_epsilon",
        clip_grad="max_grad_norm",
        lr="learning_rate",
        lr_warmup_fraction="warmup_ratio",
        lr_warmup_iters="warmup_steps",
        train_iters="max_steps",
    ),
    chosen(
        "lr_decay_style",
        "`lr_scheduler_type`: `cosine` (`cosine_with_min_lr` with `min_lr`), `linear` or `constant_with_warmup`",
        {
            "cosine": {"lr_scheduler_type": "cosine"},
            "linear": {"lr_scheduler_type": "linear"},
            "constant": {"lr_scheduler_type": "constant_with_warmup"},
        },
    ),
    combined("nothing if it equals `train_iters`, and otherwise it is refused", lr_decay_iters=int),
    combined("`run_name`, unless `swanlab_exp_name` is given", wandb_exp_name=str),
    chosen(
        "recompute_granularity",
        "`gradient_checkpointing` true for `full` and false for `none`; with `selective` the planner decides",
        {"selective": {}, "full": {"gradient_checkpointing": True}, "none": {"gradient_checkpointing": False}},
    ),
    chosen("optimizer_cpu_offload", "`offload_optimizer`", {True: {}, False: {}}),
    chosen("no_save_optim", "`save_state_limit 0`", {True: {"save_state_limit": 0}, False: {}}),
    chosen("router_replay_mode", "`R3` is `router_replay`", {"disabled": {}, "R3": {"router_replay": True}}),
    chosen("merge_lora", "a notice: merge with `hybrid-grpo convert --merge_lora true`", {True: {}, False: {}}),
    translated("eval_iters", "0 is `eval_strategy no`; a positive number is refused", _eval_iters),
    no_effect(
        "Micro-batches are packed up to `micro_batch_tokens`, and the loss doesn't depend on them",
        "micro_batch_size mlp_padding_free data_sharding sequence_packing_scheduler",
    ),
    no_effect(
        "Activation checkpointing recomputes every layer or none",
        "recompute_method recompute_modules recompute_num_layers moe_layer_recompute",
    ),
    no_effect(
        "The trainer chooses its kernels, fusions and their precision",
        "accumulate_allreduce_grads_in_fp32 apply_query_key_layer_scaling apply_rope_fusion attention_backend "
        "attention_softmax_in_fp32 bias_activation_fusion bias_dropout_fusion cross_entropy_fusion_impl "
        "cross_entropy_loss_fusion gradient_accumulation_fusion linear_decoupled_in_proj manual_gc manual_gc_eval "
        "manual_gc_steps masked_softmax_fusion moe_enable_deepep moe_grouped_gemm moe_permute_fusion moe_router_dtype "
        "moe_shared_expert_overlap moe_token_dispatcher_type optimizer_cuda_graph te_rng_tracker "
        "use_precision_aware_optimizer",
    ),
    no_effect(
        MEGATRON_SPLITS,
        "account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split align_grad_reduce "
        "align_param_gather batch_p2p_comm cp_comm_type cp_partition_mode data_parallel_random_init "
        "data_parallel_sharding_strategy decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers "
        "microbatch_group_size_per_vp_stage nccl_comm_warmup overlap_grad_reduce overlap_p2p_comm "
        "overlap_param_gather overlap_param_gather_with_optimizer_step pipeline_model_parallel_layout "
        "skip_megatron_init use_megatron_fsdp virtual_pipeline_model_parallel_size",
        expert_tensor_parallel_size=1,
        optimizer_offload_fraction=1.0,
        use_distributed_optimizer=True,
    ),
    no_effect(
        "Weights are read from safetensors and saved as safetensors, which resume on any layout",
        "async_save bridge_backend dist_ckpt_optim_fully_reshardable dist_ckpt_save_pre_mcore_014 "
        "distrib_optim_fully_reshardable_mem_efficient no_load_optim no_load_rng no_save_rng perform_initialization "
        "save_missing_weights use_cpu_initialization use_persistent_ckpt_worker",
        save_safetensors=True,
    ),
    no_effect(SAMPLER_RUNS, "offload_bridge"),
    no_effect("Megatron-SWIFT's GRPO reads only `max_completion_length`", "max_new_tokens"),
    no_effect(ONLY_TEXT, "language_model_only vit_attn_impl vit_gradient_checkpointing_kwargs"),
    no_effect(OWN_LOGS, "tensorboard_dir tensorboard_queue_size"),
    no_effect(TRACKER_VARIABLES, "wandb_project"),
    no_effect(OTHER_ALGORITHMS, "calculate_KL f_divergence_type reference_free"),
    no_effect(
        "They belong to model families that are not supported",
        "apply_dsa_kernel_fusion csa_dense_mode dsa_indexer_loss_coeff dsa_indexer_use_sparse_loss "
        "mhc_recompute_layer_num use_fused_mhc",
    ),
    no_effect(
        PART_OF_REFUSED,
        "end_weight_decay fp4_param_gather fp4_recipe fp8_amax_compute_algo fp8_amax_history_len fp8_param_gather "
        "fp8_recipe lr_wsd_decay_iters lr_wsd_decay_style moe_pad_expert_input_to_capacity moe_token_drop_policy "
        "mtp_decoder_input_detach mtp_loss_scaling_factor mtp_shared_weights muon_coefficient_type "
        "muon_extra_scale_factor muon_fp32_matmul_prec muon_momentum muon_num_ns_steps muon_scalar_optimizer "
        "muon_scale_mode muon_split_qkv muon_tp_mode muon_use_nesterov sgd_momentum start_weight_decay",
    ),
    unsupported(
        ONLY_ADAMW,
        exp_avg_dtype="fp32",
        exp_avg_sq_dtype="fp32",
        main_grads_dtype="fp32",
        main_params_dtype="fp32",
        optimizer="adam",
    ),
    unsupported(SCHEDULES, lr_warmup_init=0.0),
    unsupported(
        "weight decay is constant, and skips biases and norms",
        apply_wd_to_qk_layernorm=False,
        weight_decay_incr_style="constant",
    ),
    unsupported("--loss_type sets the normalization. Use dapo for a mean over tokens", calculate_per_token_loss=False),
    unsupported(NO_QUANTIZATION, "fp4_format fp8_format"),
    unsupported(
        NO_AUXILIARY_LOSS, moe_aux_loss_coeff=0.0, moe_router_load_balancing_type="aux_loss", moe_z_loss_coeff=0.0
    ),
    unsupported("an expert has no capacity, and drops no token. Leave it out", "moe_expert_capacity_factor"),
    unsupported("there is no multi-token prediction", mtp_num_layers=0),
    unsupported("arguments can't be passed on to Megatron-Core", "megatron_extra_kwargs"),
    unsupported(
        "Megatron's checkpoints are not loaded directly. Convert them to safetensors, and give that folder",
        "mcore_adapter mcore_model mcore_ref_adapter mcore_ref_model",
    ),
    unsupported("only this trainer's checkpoints resume. Use --resume_from_checkpoint", finetune=True),
    base=COMMON,
)


class Megatron(SwiftTranslation):
    """The flags that the arguments of `megatron rlhf` stand for.

    Its batch sizes count completions, as ours do, and its --steps_per_generation counts optimizer steps.
    """

    rows = MEGATRON
    DEFAULTS: ClassVar[Flags] = {
        "tuner_type": "full",
        "global_batch_size": 16,
        "use_vllm": True,
        "scale_rewards": "group",  # for every advantage estimator
        "kl_in_reward": False,
        "truncation_strategy": "left",
    }

    def combine(self) -> None:
        super().combine()
        self._combine_defaults()
        self._combine_schedule()
        self._combine_evaluation()
        steps, accumulation = self.choice("steps_per_generation"), self.choice("gradient_accumulation_steps")
        if isinstance(steps, int) and isinstance(accumulation, int):  # our flag counts accumulation steps
            self.flags["steps_per_generation"] = steps * accumulation
        if self.choice("no_load_optim") and self.flags.get("resume_from_checkpoint"):
            self.refuse("no_load_optim", "a resume restores everything. Give the checkpoint as --model or --adapters")
        if self.choice("optimizer_cpu_offload"):
            self.override("offload_optimizer", "optimizer_cpu_offload")
        if self.choice("merge_lora"):
            notify("Checkpoints hold the adapter alone. Merge one with `hybrid-grpo convert SRC DST --merge_lora`.")

    def _combine_defaults(self) -> None:
        if model := self.flags.get("model"):
            self.defaults["output_dir"] = f"megatron_output/{PurePath(str(model)).name}"
        if self.choice("wandb_exp_name") is not None and "run_name" not in self.flags:
            self.override("run_name", "wandb_exp_name")
        if self.flags.get("adapters") or self.flags.get("ref_adapters"):
            self.defaults["tuner_type"] = "lora"
        if (self.defaults | self.flags)["tuner_type"] == "lora" and not self.flags.get("adapters"):
            self.defaults["lora_dropout"] = LORA_DROPOUT

    def _combine_schedule(self) -> None:
        if self.choice("num_train_epochs") and self.choice("train_iters") and not self.choice("max_steps"):
            self.drop("max_steps", "with --num_train_epochs")
        if self.choice("lr_warmup_fraction") is not None:
            self.drop("warmup_steps", "with --lr_warmup_fraction")
        schedule = self.flags.get("lr_scheduler_type", "cosine")
        if self.choice("lr_decay_iters") not in (None, parsed(self.flags.get("max_steps"))):
            self.refuse("lr_decay_iters", SCHEDULES)
        if not self.choice("min_lr"):
            self.flags.pop("min_lr", None)
        elif schedule == "cosine":
            self.flags["lr_scheduler_type"] = "cosine_with_min_lr"
        elif schedule == "linear":
            self.refuse("min_lr", "a linear schedule ends at 0. Use --lr_decay_style cosine")

    def _combine_evaluation(self) -> None:
        """Megatron-SWIFT holds no rows out unless it is asked to, and evaluates once an epoch if it saves so."""
        if not (self.flags.get("val_dataset") or self.choice("split_dataset_ratio")):
            self.drop("eval_steps", "without --val_dataset or --split_dataset_ratio")
        elif self.flags.get("save_strategy") == "epoch":
            self.drop("eval_steps", "with --save_strategy epoch")
