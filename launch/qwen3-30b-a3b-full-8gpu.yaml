# Full fine-tuning of a mixture of experts on one node of 8 x 80 GB. The planner divides the experts among all eight
# GPUs and shares them with vLLM, which leaves room for Adam on the GPUs. A checkpoint takes 0.4 TiB of disk.
#
#   hybrid-grpo plan --config launch/qwen3-30b-a3b-full-8gpu.yaml --gpus 8
#   NPROC_PER_NODE=8 hybrid-grpo train --config launch/qwen3-30b-a3b-full-8gpu.yaml --output_dir output/30b-a3b
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen3-30B-A3B
tuner_type: full
learning_rate: 1.0e-6
dataset: [openai/gsm8k:main]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 2048
num_generations: 8
global_batch_size: 128
num_train_epochs: 1
logging_steps: 1
save_steps: 50
save_total_limit: 2
