"""Initialize a torch process group on Ray Train's workers.

Train's default rendezvous listens on every interface without authentication, even for a single
worker. This one listens only on the address that Ray uses, and only if there are several workers.
"""

import ipaddress
import os
import socket

import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig
from torch import distributed


class _NoRendezvousBackend(Backend):
    share_cuda_visible_devices = True


class NoRendezvousConfig(TorchConfig):
    """Selects each worker's GPU, but leaves the rendezvous to `init_process_group`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoRendezvousBackend


def init_process_group(device: str) -> tuple[int, int]:
    """Join the process group, with NCCL if `device` is "cuda", and return (rank, world size)."""
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    if world_size == 1:
        return rank, world_size
    host = ray.util.get_node_ip_address()
    if ipaddress.ip_address(host).is_loopback:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))
    listener = socket.create_server((host, 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener.getsockname() if listener else None)
    store = distributed.TCPStore(
        host,
        port,
        world_size,
        is_master=rank == 0,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    return rank, world_size
