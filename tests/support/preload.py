"""What the ranks' server imports before it forks. Nothing here may compute, start a thread or touch CUDA.

Whatever a run imports or caches after the fork, each rank of each test pays for again.
"""

import gc
import warnings
from importlib import import_module
from importlib.util import find_spec

from hybrid_grpo.distributed.imports import importing

ALWAYS = (
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen3.modeling_qwen3",
    "hybrid_grpo.cli.train",
    "hybrid_grpo.distributed.launch",
    "tests.support.command",
)
WITHOUT_GPUS = (  # ranks on a GPU are spawned, and import these themselves
    "hybrid_grpo.rollout.hf_engine",
    "hybrid_grpo.trainer",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.models.mimo",
    "transformers.models.qwen3_5.modeling_qwen3_5",  # and with it all of fla-core
    "numpy.ma",
)
WITH_VLLM = ("hybrid_grpo.rollout.vllm.engine",)

warnings.filterwarnings("ignore", "Triton is not supported", module="fla")
with importing():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from hybrid_grpo.distributed.world import gpu_count

    for name in ALWAYS if gpu_count() else (*ALWAYS, *WITHOUT_GPUS, *(WITH_VLLM if find_spec("vllm") else ())):
        import_module(name)
    get_checkpoint_conversion_mapping("llama")  # compiles every family's patterns

# vLLM's shutdown would thaw all that was imported and walk it, for two seconds in every rank of every test.
gc.unfreeze = lambda: None
