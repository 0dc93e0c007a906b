# LoRA at 32,768 tokens on one node of 8 x 80 GB. The planner chooses TP 8 with shared weights, which leaves the
# most room for the KV cache. --tensor_model_parallel_size 4 gives two replicas, each with a third of that cache.
#
#   hybrid-grpo plan --config launch/qwen2.5-72b-lora-8gpu-32k.yaml --gpus 8
#   NPROC_PER_NODE=8 hybrid-grpo train --config launch/qwen2.5-72b-lora-8gpu-32k.yaml --output_dir output/72b-32k
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen2.5-72B-Instruct
tuner_type: lora
lora_rank: 16
dataset: [AI-MO/NuminaMath-TIR]
reward_funcs: [accuracy]
use_vllm: true
max_length: 2048
max_completion_length: 30720
num_generations: 8
global_batch_size: 64
num_train_epochs: 1
logging_steps: 1
save_steps: 25
