# LoRA on a mixture of experts, on one node of 4 x 80 GB. The planner chooses TP 4 and EP 4, where the trainer and
# vLLM share one copy of the weights.
#
#   hybrid-grpo plan --config launch/qwen3.5-35b-a3b-lora-4gpu.yaml --gpus 4
#   NPROC_PER_NODE=4 hybrid-grpo train --config launch/qwen3.5-35b-a3b-lora-4gpu.yaml --output_dir output/35b-a3b-lora
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen3.5-35B-A3B
tuner_type: lora
lora_rank: 16
dataset: [openai/gsm8k:main]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 2048
num_generations: 8
global_batch_size: 128
num_train_epochs: 1
logging_steps: 1
save_steps: 25
