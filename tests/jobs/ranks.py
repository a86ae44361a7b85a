"""Forks a job into two gloo ranks on loopback. Unlike torchrun, it imports torch only once."""

import os
import tempfile

import torch._dynamo  # noqa: F401
import torch.distributed as dist


def start():
    """Return this process's rank."""
    store = os.path.join(tempfile.mkdtemp(), "store")
    rank = int(os.fork() == 0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    return rank
