"""One module per model family, named for its `model_type`.

Each has `tensors(dims)`, its table, and `REQUIRED`, the config.json values that the table takes for granted.
A mixture of experts also has `experts(config)`.
"""
