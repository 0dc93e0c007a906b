"""What the ranks' server imports before it forks. Nothing here may compute, start a thread or touch CUDA."""

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.models.qwen2.modeling_qwen2
import transformers.models.qwen3.modeling_qwen3  # noqa: F401
