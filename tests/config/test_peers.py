"""What the arguments of `swift rlhf` and `megatron rlhf` become."""

import re
import shlex

import pytest

from hybrid_grpo.algorithm.schedule import batches_per_generation, requested_batch_size
from hybrid_grpo.cli import eval as eval_command
from hybrid_grpo.cli import megatron, plan, train
from hybrid_grpo.errors import UserError, collect_notices

SWIFT, MEGATRON = train.COMMAND, megatron.RLHF
REQUIRED = "--model org/m --dataset d --reward_funcs accuracy"


def parse(command, words):
    with collect_notices() as notices:
        return command.parse(shlex.split(f"{words} {REQUIRED}")).settings, notices


@pytest.mark.parametrize(
    ("command", "words", "expected"),
    [
        (SWIFT, "--enable_thinking false", {"chat_template_kwargs": {"enable_thinking": False}}),
        (
            SWIFT,
            """--enable-thinking --chat_template_kwargs '{"a": 1}'""",
            {"chat_template_kwargs": {"a": 1, "enable_thinking": True}},
        ),
        (SWIFT, "--bf16 --save_only_model true", {"torch_dtype": "bfloat16", "save_state_limit": 0}),
        (SWIFT, "--max_new_tokens 7 --max_completion_length 9", {"max_completion_length": 7}),
        (SWIFT, "--sequence_parallel_size 2 --adapters a", {"context_parallel_size": 2, "adapters": "a"}),
        (SWIFT, "--vllm_server_base_url http://node:81", {"vllm_server_host": "node", "vllm_server_port": 81}),
        (SWIFT, "--warmup_steps 0.1 --swanlab_exp_name 007", {"warmup_ratio": 0.1, "run_name": "007"}),
        (SWIFT, "--repetition_penalty 1.00 --use_dora False --lora_bias none --fp16 false --padding_free false", {}),
        (SWIFT, "--loss_scale last_round --optim adamw_torch --teacher_model None", {}),
        (MEGATRON, "", {"tuner_type": "full", "use_vllm": True, "output_dir": "megatron_output/m", "lora_dropout": 0}),
        (MEGATRON, "--tuner_type lora", {"lora_dropout": 0.05, "truncation_strategy": "left"}),
        (MEGATRON, "--adapters a", {"tuner_type": "lora"}),
        (MEGATRON, "--advantage_estimator rloo", {"scale_rewards": "group", "kl_in_reward": False}),
        (MEGATRON, "--lr 1e-6 --clip_grad 2 --adam_eps 1", {"learning_rate": 1e-6, "max_grad_norm": 2}),
        (MEGATRON, "--min_lr 1e-7", {"lr_scheduler_type": "cosine_with_min_lr", "min_lr": 1e-7}),
        (MEGATRON, "--min_lr 0 --train_iters 9 --lr_decay_iters 9", {"lr_scheduler_type": "cosine", "max_steps": 9}),
        (MEGATRON, "--lr_decay_style constant --lr_warmup_iters 3", {"lr_scheduler_type": "constant_with_warmup"}),
        (MEGATRON, "--recompute_granularity none --finetune", {"gradient_checkpointing": False}),
        (
            MEGATRON,
            "--recompute_granularity full --no_save_optim",
            {"gradient_checkpointing": 1, "save_state_limit": 0},
        ),
        (MEGATRON, "--optimizer_cpu_offload true --offload_optimizer false", {"offload_optimizer": True}),
        (MEGATRON, "--router_replay_mode R3 --eval_iters -1", {"router_replay": True, "eval_strategy": None}),
    ],
)
def test_arguments_keep_their_meaning(command, words, expected):
    settings, notices = parse(command, words)
    assert ({name: settings.flat()[name] for name in expected}, notices) == (expected, [])


@pytest.mark.parametrize("extra", ["", "--gradient_accumulation_steps 2"])
def test_megatrons_batch_is_global_and_its_generation_counts_optimizer_steps(extra):
    batch = parse(MEGATRON, f"--micro_batch_size 4 --steps_per_generation 3 {extra}")[0].batch
    assert (requested_batch_size(batch, 8), batches_per_generation(batch, 8)) == (16, 3)


@pytest.mark.parametrize(
    ("words", "flag", "value", "label"),
    [
        ("--train_iters 5 --num_train_epochs 1", "max_steps", None, "--train_iters"),
        ("--lr_warmup_iters 5 --lr_warmup_fraction 0.1", "warmup_steps", 0, "--lr_warmup_iters"),
        ("--eval_steps 5", "eval_steps", None, "--eval_steps"),
        ("--max_new_tokens 7 --max_completion_length 9", "max_completion_length", 9, "--max_new_tokens"),
    ],
)
def test_what_megatron_overrides_gets_a_notice(words, flag, value, label):
    settings, notices = parse(MEGATRON, words)
    assert (settings.flat()[flag], [notice.split()[0] for notice in notices]) == (value, [label])


def test_one_notice_names_all_arguments_without_effect():
    words = "--attn_impl flash_attn --swanlab_token SECRET --move_model_batches 4 --report_to mlflow tensorboard"
    settings, (tracker, unused) = parse(SWIFT, words)
    assert unused.startswith("--attn_impl, --swanlab_token, --move_model_batches have no effect here")
    assert "mlflow" in tracker and "SECRET" not in unused
    assert settings == parse(SWIFT, "--report_to tensorboard")[0]


def test_one_message_names_every_problem():
    words = "--teacher_model t --quant_method bnb --quant_bits 4 --loss_type fipo --lr 1 --frobnicate 2 --beta much"
    with pytest.raises(UserError) as caught:
        parse(SWIFT, f"{words} --hub_token SECRET --vllm_server_host a b")
    starts = [
        "--teacher_model is not supported: there is no distillation",
        "--quant_method bnb, --quant_bits 4 are not supported: the only quantization",
        "--loss_type fipo is not supported: that loss is not implemented",
        "--hub_token is not supported",
        "--vllm_server_host a b is not supported: there is one rollout server",
        "Unknown flag --lr. Here it is called --learning_rate.",
        "Unknown flag --frobnicate. See",
        "--beta can't be 'much'",
    ]
    lines = str(caught.value).splitlines()
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


@pytest.mark.parametrize(
    ("command", "words", "message"),
    [
        (SWIFT, "--repetition_penalty 1.05", "--repetition_penalty 1.05 is not supported"),
        (SWIFT, "--response_prefix ''", "--response_prefix is not supported"),
        (MEGATRON, "--no_load_optim --resume_from_checkpoint auto", "a resume restores everything"),
        (SWIFT, "--use_dora", "--use_dora true is not supported"),
        (SWIFT, "--bf16 true --torch_dtype float32", "contradict each other"),
        (SWIFT, "--bf16 maybe", "--bf16 maybe is not supported: use True or False"),
        (SWIFT, "--enable_thinking maybe", "use true or false"),
        (SWIFT, "--max_new_tokens many", "--max_new_tokens can't be 'many'"),
        (SWIFT, "--max_new_tokens 0", "--max_new_tokens can't be '0'"),
        (SWIFT, "--loss_scale last_round --multi_turn_scheduler s", "covers every sampled token"),
        (SWIFT, "--micro_batch_size 2", "It belongs to `hybrid-grpo megatron rlhf`"),
        (SWIFT, "--atn_impl sdpa", "Did you mean --attn_impl?"),
        (MEGATRON, "--lr fast", "--lr can't be 'fast'"),
        (MEGATRON, "--train_iters 9 --lr_decay_iters 5", "--lr_decay_iters 5 is not supported"),
        (MEGATRON, "--lr_decay_style linear --min_lr 1e-7", "a linear schedule ends at 0"),
        (MEGATRON, "--finetune false", "Use --resume_from_checkpoint"),
        (MEGATRON, "--moe_expert_capacity_factor 2", "drops no token"),
    ],
)
def test_what_would_change_the_result_is_refused(command, words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(command, words)


def test_a_config_file_takes_the_same_arguments_in_every_command(tmp_path):
    recipe = tmp_path / "run.yaml"
    recipe.write_text("enable_thinking: no\nadapters: [a]\nattn_impl: sdpa\nbf16: true\nteacher_model:\nmin_p: 0\n")
    flags = parse(SWIFT, "--enable_thinking false --adapters a --attn_impl sdpa --bf16")
    assert parse(SWIFT, f"--config {recipe}") == parse(SWIFT, str(recipe)) == parse(plan.COMMAND, str(recipe)) == flags
    assert parse(SWIFT, f"{recipe} --torch_dtype float32")[0].model.torch_dtype == "float32"
    with collect_notices():
        evaluated = eval_command.COMMAND.parse(["--config", str(recipe), *REQUIRED.split(), "--adapters", "b", "c"])
    assert (evaluated.data.chat_template_kwargs, evaluated.adapters) == ({"enable_thinking": False}, ("b", "c"))

    recipe.write_text("lr: 1e-6\noptimizer: muon\nlearning_rat: 1\n")
    with pytest.raises(UserError, match=r"line 2: optimizer muon is not supported.*\n.*line 3: learning_rat is no"):
        parse(megatron.PLAN, f"--config {recipe}")
