"""GRPO with Megatron-Core training and vLLM sampling on the same GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hybrid_grpo.compat.trl_config import GRPOConfig
    from hybrid_grpo.compat.trl_trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
_MODULES = {"GRPOConfig": "trl_config", "GRPOTrainer": "trl_trainer"}


def __getattr__(name: str) -> Any:
    """Import GRPOConfig and GRPOTrainer on first use: they import torch, which would slow `hybrid-grpo --help`."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.compat.{_MODULES[name]}"), name)
