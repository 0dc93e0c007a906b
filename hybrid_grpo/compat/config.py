"""`GRPOConfig`."""

from typing import Any

from hybrid_grpo.compat.names import DEFAULTS, RENAMED
from hybrid_grpo.compat.translation import FLAGS, KNOWN, Translation


class GRPOConfig:
    """TRL's arguments with TRL's defaults, and every flag of `hybrid-grpo train`. Each is checked as it is set."""

    def __init__(self, output_dir: Any = None, **arguments: Any) -> None:
        self._update(arguments if output_dir is None else {"output_dir": output_dir, **arguments})

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: value})

    def __getattr__(self, name: str) -> Any:
        """The default of an argument that was left out, or None where the run chooses."""
        if name not in KNOWN:
            raise AttributeError(f"GRPOConfig has no argument {name}")
        flag = FLAGS.get(RENAMED.get(name, name))
        return DEFAULTS.get(name, flag.info.default if flag and not flag.info.is_required() else None)

    def __repr__(self) -> str:
        return f"GRPOConfig({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def to_dict(self) -> dict[str, Any]:
        """The arguments that were given."""
        return dict(vars(self))

    def _update(self, arguments: dict[str, Any]) -> None:
        translation = Translation(vars(self) | arguments)
        # The model and the rewards come with the trainer, so stand-ins let the other values be checked now.
        weights = translation.flags.get("reward_weights")
        rewards = [str(index) for index in range(len(weights) if weights and isinstance(weights, list) else 1)]
        translation.settings({}, model="model", reward_funcs=rewards, reward_model=())
        vars(self).update(arguments)
