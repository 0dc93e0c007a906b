# LoRA on one 80 GB GPU, on Qwen's own FP8 checkpoint. The trainer and vLLM share one copy of the weights. The GPU must
# be Ada, Hopper or later.
#
#   hybrid-grpo plan --config launch/qwen3-32b-fp8-lora-1gpu.yaml --gpus 1
#   NPROC_PER_NODE=1 hybrid-grpo train --config launch/qwen3-32b-fp8-lora-1gpu.yaml --output_dir output/32b-fp8
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen3-32B-FP8
tuner_type: lora
lora_rank: 16
dataset: [openai/gsm8k:main]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 2048
num_generations: 8
global_batch_size: 32
num_train_epochs: 1
logging_steps: 1
save_steps: 25
