# LoRA on 2 x 80 GB. The frozen weights are quantised to FP8 as they load, and the trainer and vLLM share one copy of
# them at TP 2. The GPUs must be Ada, Hopper or later.
#
#   hybrid-grpo plan --config launch/qwen2.5-72b-fp8-lora-2gpu.yaml --gpus 2
#   NPROC_PER_NODE=2 hybrid-grpo train --config launch/qwen2.5-72b-fp8-lora-2gpu.yaml --output_dir output/72b-fp8
#
# Flags override these keys. The recipe has been planned, not run on GPUs; see docs/scaling.md.
model: Qwen/Qwen2.5-72B-Instruct
tuner_type: lora
lora_rank: 16
quant_method: fp8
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
