"""vLLM's server on GPUs of its own, and the trainer's side of it.

The trainer: `session` takes the server, `sender` pushes weights, and `sampler` posts requests. On a CPU they import no
vLLM. The server: `serve` adds `routes` and a `guard` to vLLM's app, and each worker runs a `receiver`.
"""
