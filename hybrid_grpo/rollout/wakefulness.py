"""The order of a sampler's sleep and wake calls.

It is held to even where sleep releases nothing, so that a wrong order shows in every configuration.
"""

# Also vLLM's tags for the two.
WEIGHTS = "weights"
CACHE = "kv_cache"


class Wakefulness:
    def __init__(self) -> None:
        self._asleep: set[str] = set()
        self._dropped = False

    def sleep(self, *, drops_weights: bool = False) -> None:
        self._asleep, self._dropped = {WEIGHTS, CACHE}, drops_weights

    def wake_weights(self) -> bool:
        """Whether they come back without their values."""
        lost = self._dropped and WEIGHTS in self._asleep
        self._asleep.discard(WEIGHTS)
        return lost

    def weights_changed(self) -> None:
        self._require_weights()
        self._dropped = False

    def wake_cache(self) -> None:
        self.require_written()
        self._asleep.clear()

    def require_written(self) -> None:
        self._require_weights()
        if self._dropped:  # on a GPU they may now be zeros, which would sample without any error
            raise RuntimeError("Sleep dropped the sampler's weights. Write them and call weights_changed() first.")

    def require_awake(self) -> None:
        if self._asleep:
            raise RuntimeError("The sampler is asleep. Call wake_weights() and wake_cache() first.")

    def _require_weights(self) -> None:
        if WEIGHTS in self._asleep:
            raise RuntimeError("The sampler's weights are asleep. Call wake_weights() first.")
