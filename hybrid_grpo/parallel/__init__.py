"""Everything that imports Megatron."""

import logging
import sys
import traceback
import warnings

from hybrid_grpo.parallel.extensions import extensions

# Megatron imports these whenever they are installed, which takes each rank about eight seconds. It uses them only for
# its own inference engine, linear attention and timers, and this trainer uses none of those.
_NOT_FOR_MEGATRON = ("fla", "flashinfer", "wandb")


class _HideFromMegatron:
    """An import finder that fails Megatron's optional imports of those packages. All other code can import them."""

    def find_spec(self, name: str, *_: object) -> None:
        if name in _NOT_FOR_MEGATRON:
            callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
            if next(caller for caller in callers if not caller.startswith("importlib")).startswith("megatron."):
                raise ModuleNotFoundError(f"hybrid-grpo hides {name} from Megatron", name=name)


sys.meta_path.insert(0, _HideFromMegatron())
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
