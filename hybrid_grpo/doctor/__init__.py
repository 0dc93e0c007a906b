"""Checks a machine or a cluster: its packages, devices, kernels and network, and a trial run of the user's job."""
