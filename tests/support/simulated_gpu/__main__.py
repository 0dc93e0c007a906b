"""`python -m tests.support.simulated_gpu COMMAND [flags]` runs `hybrid-grpo` on NPROC_PER_NODE simulated GPUs."""

import os
import sys

from tests.support.simulated_gpu.launch import environment

if __name__ == "__main__":
    variables = os.environ | environment(int(os.environ.get("NPROC_PER_NODE", 1)))
    os.execve(sys.executable, [sys.executable, "-m", "hybrid_grpo", *sys.argv[1:]], variables)
