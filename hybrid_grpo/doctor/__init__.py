"""Proves a machine or a cluster: its packages, devices, kernels and links, and a trial run of the user's job."""
