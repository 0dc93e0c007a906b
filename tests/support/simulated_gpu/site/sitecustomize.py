"""With this folder on PYTHONPATH, every Python process has the simulated GPUs."""

from tests.support.simulated_gpu import install

install()
