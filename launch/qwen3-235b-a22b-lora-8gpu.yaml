# LoRA on a mixture of experts in bfloat16, on one node of 8 x 80 GB. The planner chooses TP 8 and EP 8, where the
# trainer and vLLM hold the same experts on each GPU, and share one copy of the weights.
#
#   hybrid-grpo plan --config launch/qwen3-235b-a22b-lora-8gpu.yaml --gpus 8
#   NPROC_PER_NODE=8 hybrid-grpo train --config launch/qwen3-235b-a22b-lora-8gpu.yaml --output_dir output/235b
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen3-235B-A22B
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
