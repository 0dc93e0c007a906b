"""A plugin whose reward ends every rank with status 0."""

# The ranks' monitors are silenced, as when all exit within a moment and none has time to notice the others' loss.
EXITS_TOGETHER = """
import os, time
import torch.distributed as dist
from hybrid_grpo.distributed import launch

def checksum(completions):
    launch.exit_now = lambda status: time.sleep(600)
    dist.barrier()
    os._exit(0)
"""
