"""What the ranks' server imports before it forks. Nothing here may compute, start a thread or touch CUDA."""

import gc
from importlib.util import find_spec

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.models.qwen2.modeling_qwen2
import transformers.models.qwen3.modeling_qwen3  # noqa: F401

from hybrid_grpo.distributed.world import gpu_count

if not gpu_count():  # ranks on a GPU are spawned, and import these themselves
    import hybrid_grpo.rollout.hf_engine
    import hybrid_grpo.trainer

    if find_spec("vllm"):
        import hybrid_grpo.rollout.vllm.engine  # noqa: F401

# vLLM's shutdown would thaw all that was imported and walk it, for two seconds in every rank of every test.
gc.unfreeze = lambda: None
