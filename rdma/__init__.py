"""Experts, weights and LoRA adapters, streamed over RDMA or TCP into registered memory."""

from slotwise.rdma.errors import PeerError
from slotwise.rdma.expert_client import ExpertClient
from slotwise.rdma.expert_server import ExpertServer
from slotwise.rdma.packing import pack
from slotwise.rdma.pump import Transfer
from slotwise.rdma.region import Region
from slotwise.rdma.weight_client import WeightClient
from slotwise.rdma.weight_server import WeightServer
from slotwise.rdma.wire import VerbsServerParams

__all__ = [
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
