"""A simulated H100 node, on which the CUDA branches of the trainer, Megatron and vLLM run with real values.

A "GPU" tensor is a CPU tensor whose storage carries a device index. The libraries are real. Only what needs the
hardware is replaced: the driver, NCCL (by gloo), compiled kernels (by PyTorch) and Triton's compiler (by its
interpreter). So the simulation can't show streams, NCCL's ordering, real kernels, Inductor's code, memory or speed.

`tests.support.simulated_gpu.launch` runs commands on it. This file stays light: every child process imports it.
"""

from importlib import import_module

COUNT_VARIABLE = "SIMULATED_GPUS"
REPORT_VARIABLE = "SIMULATED_GPU_REPORTS"  # a folder, in which each rank leaves its counters
PARTS = ("driver", "tensors", "nccl", "graphs", "torch_kernels", "triton_kernels", "triton_caches", "vllm_patches")


def install():
    """Simulate the GPUs in this process, from the moment that it imports torch."""
    from wrapt import register_post_import_hook

    def install_parts(torch):
        for part in PARTS:
            import_module(f"{__name__}.{part}").install()

    register_post_import_hook(install_parts, "torch")
