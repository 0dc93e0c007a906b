#!/usr/bin/env bash
# Installs hybrid-grpo and teaches SmolLM2-135M-Instruct to complete sums. Further flags go to `hybrid-grpo train`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
mkdir -p "$root/output"
run=$(mktemp -d "$root/output/demo-$(date +%Y%m%d-%H%M%S)-XXX")
python "$root/examples/arithmetic.py" "$run/sums.jsonl"

NPROC_PER_NODE=${NPROC_PER_NODE:-$((gpus > 0 ? gpus : 2))} exec hybrid-grpo train \
    --model HuggingFaceTB/SmolLM2-135M-Instruct \
    --tuner_type full \
    --dataset "$run/sums.jsonl" \
    --system "Be brief." \
    --external_plugins "$root/examples/arithmetic.py" \
    --reward_funcs exact_equation \
    --use_vllm true \
    --num_generations 8 \
    --global_batch_size 16 \
    --per_device_train_batch_size 8 \
    --max_completion_length 10 \
    --temperature 1.0 \
    --learning_rate 2e-5 \
    --lr_scheduler_type constant \
    --beta 0 \
    --gradient_checkpointing false \
    --max_steps 10 \
    --logging_steps 1 \
    --log_completions true \
    --output_dir "$run" \
    "$@"
