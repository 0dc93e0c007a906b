# Full fine-tuning on one node of 8 x 80 GB, at TP 8 with shared weights. Adam lives and steps on the host, which
# needs about 1.3 TiB of RAM, and a checkpoint takes 0.9 TiB of disk.
#
#   hybrid-grpo plan --config launch/qwen2.5-72b-full-8gpu.yaml --gpus 8
#   NPROC_PER_NODE=8 hybrid-grpo train --config launch/qwen2.5-72b-full-8gpu.yaml --output_dir output/72b-full
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen2.5-72B-Instruct
tuner_type: full
offload_optimizer: true
gradient_checkpointing: true
learning_rate: 1.0e-6
dataset: [openai/gsm8k:main]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 2048
num_generations: 8
global_batch_size: 256
num_train_epochs: 1
logging_steps: 1
save_steps: 50
save_total_limit: 2
