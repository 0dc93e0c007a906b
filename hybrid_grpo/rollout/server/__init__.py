"""Server mode: vLLM on its own GPUs, and the trainer's client for it.

In the trainer, `client` holds the session and posts requests, and `weight_sender` pushes weights. On a CPU they import
no vLLM. In the server, `app` adds `routes` and authentication to vLLM's app, and each worker runs a `weight_receiver`.
Both sides use `protocol` for the messages, and `transport` or `nccl` for the weights.
"""
