"""The trial run's reward, loaded as a plugin."""


def spread(completion_ids: list[list[int]]) -> list[float]:
    """Differs between the completions of a random model, so that they have advantages."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]
