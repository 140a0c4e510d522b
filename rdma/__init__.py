"""Experts, weights and LoRA adapters, streamed over RDMA or TCP into registered memory."""

from slotwise.rdma.client.expert_client import ExpertClient
from slotwise.rdma.client.transfer import Region, Transfer
from slotwise.rdma.client.weight_client import WeightClient
from slotwise.rdma.errors import PeerError
from slotwise.rdma.expert_cache.cache import ExpertCache
from slotwise.rdma.pack.packer import pack
from slotwise.rdma.protocol import VerbsServerParams
from slotwise.rdma.server.expert_server import ExpertServer
from slotwise.rdma.server.weight_server import WeightServer

__all__ = [
    "ExpertCache",
    "ExpertClient",
    "ExpertServer",
    "PeerError",
    "Region",
    "Transfer",
    "VerbsServerParams",
    "WeightClient",
    "WeightServer",
    "pack",
]
