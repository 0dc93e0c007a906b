"""Keeps the trackers on this machine, and finds wandb's own process."""

import psutil


def offline_variables(folder):
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        **{f"WANDB_{name}_DIR": str(folder / name) for name in ("CACHE", "CONFIG", "DATA")},
        "NETRC": str(folder / "netrc"),
        "SWANLAB_MODE": "offline",
        "SWANLAB_ROOT": str(folder / "swanlab"),
        "TRACKIO_DIR": str(folder / "trackio"),
    }


def wandb_core(ancestor=None):
    """The process that wandb.init started, in this process or below `ancestor`. None if there is none."""
    below = psutil.Process(ancestor).children(recursive=ancestor is not None)
    return next((child for child in below if child.name() == "wandb-core"), None)
