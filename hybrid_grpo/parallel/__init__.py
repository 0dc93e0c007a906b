"""Everything that imports Megatron."""

import logging
import warnings

from hybrid_grpo.parallel.extensions import extensions

extensions()  # before Megatron looks for them

# Megatron prints these on every rank. Each is deliberate here, or internal to Megatron.
_WARNINGS = (
    "Transformer Engine",
    "Apex",
    "absl.logging",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "full scope is deprecated",
    "MimoModelConfig is experimental",
    r"`torch\.distributed\.\w+` is deprecated",
)
_LOG_LINES = {
    "megatron.core.models.gpt.gpt_model": "GPTModel IS DEPRECATED",  # model/build.py says why it is still used
    "megatron.core.distributed.distributed_data_parallel": "Auto-computing layout",
    "torch.utils.cpp_extension": "No CUDA runtime is found",
}

warnings.filterwarnings(
    "ignore", message=f"(?s).*({'|'.join(_WARNINGS)})", module=r"megatron|torch\.distributed|hybrid_grpo"
)
for _logger in _LOG_LINES:
    logging.getLogger(_logger).addFilter(lambda record: _LOG_LINES[record.name] not in str(record.msg))
