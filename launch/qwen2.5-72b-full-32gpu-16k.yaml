# Full fine-tuning at 16,384 tokens on 4 nodes of 8 x 80 GB. The planner keeps TP inside each node and runs a pipeline
# across them, which leaves room for Adam on the GPUs. A checkpoint takes 0.9 TiB of disk.
#
#   hybrid-grpo plan --config launch/qwen2.5-72b-full-32gpu-16k.yaml --gpus 32
#   sbatch --nodes 4 launch/train.sbatch --config launch/qwen2.5-72b-full-32gpu-16k.yaml --output_dir /shared/72b-16k
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen2.5-72B-Instruct
tuner_type: full
learning_rate: 1.0e-6
dataset: [AI-MO/NuminaMath-TIR]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 14336
num_generations: 8
global_batch_size: 128
num_train_epochs: 1
logging_steps: 1
save_steps: 50
save_total_limit: 2
