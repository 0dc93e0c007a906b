# LoRA on one 80 GB GPU, where the trainer and vLLM share one copy of the weights.
#
#   hybrid-grpo plan --config launch/qwen3.5-9b-lora-1gpu.yaml --gpus 1
#   NPROC_PER_NODE=1 hybrid-grpo train --config launch/qwen3.5-9b-lora-1gpu.yaml --output_dir output/9b-lora
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen3.5-9B
tuner_type: lora
lora_rank: 16
dataset: [openai/gsm8k:main]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 2048
num_generations: 8
global_batch_size: 64
num_train_epochs: 1
logging_steps: 1
save_steps: 25
