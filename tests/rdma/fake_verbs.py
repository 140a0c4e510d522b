"""A stand-in for pyverbs, for hardware that Soft-RoCE cannot be: InfiniBand, odd GID tables, small
limits, and reads that hang in the fabric until they are let go.

Like an adapter, it refuses a READ outside its regions or between ends of different MTUs. A READ
gets no answer unless both ends are on one network and have each other's addresses right.
"""

import ctypes
import errno
import itertools
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv6Address
from pathlib import Path
from types import SimpleNamespace as Namespace

INFINIBAND, ROCE_V1, ROCE_V2 = 0, 1, 2
DOWN, INIT, ACTIVE = 1, 2, 4
FLUSHED, ACCESS_ERROR, SILENT = 5, 10, 12


class Error(Exception):
    def __init__(self, message, error_code=-1):
        super().__init__(message)
        self.error_code = error_code


def permissions(address):
    """Of the mapping that starts at `address`, as the kernel prints them."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return next((line.split()[1] for line in lines if line.startswith(f"{address:x}-")), None)


@dataclass
class Adapter:
    gids: list = field(default_factory=lambda: [("::ffff:10.0.0.1", ROCE_V2)])
    mtu: int = 4096
    max_mr_size: int = 1 << 40
    max_msg_sz: int = 1 << 30
    up: bool = True
    ethernet: bool = True
    network: str = "ethernet"  # what it is cabled to
    lid: int = 0
    sm_lid: int = 0  # 0 leaves an InfiniBand port short of active
    lmc: int = 0
    grh_required: bool = False
    active_width: int = 2  # 4 lanes
    active_speed: int = 32  # 25 Gb/s a lane
    second_port: "Adapter | None" = None
    pin_errno: int = 0
    reads: list = field(default_factory=list)  # the length of each READ that it carried


def infiniband(lid, prefix="fe80", **options):
    """Its table has a second GID, which no packet is addressed to by default."""
    gids = [(f"{prefix}::2:c903:{alias}:{lid:x}", INFINIBAND) for alias in (9, 0)]
    options = {"network": "infiniband", "sm_lid": 1} | options
    return Adapter(gids, ethernet=False, lid=lid, **options)


class Fabric:
    """Has the attributes of `pyverbs_api.load()`."""

    Error = Error
    QPCap = QPInitAttr = QPAttr = GlobalRoute = Namespace
    AHAttr = staticmethod(partial(Namespace, dlid=0, src_path_bits=0, is_global=0))
    GID = str

    def __init__(self, adapters):
        self.adapters = adapters
        self.holding = False
        self.fork_protection = 0
        self.before_linux_6_2 = False
        self.pairs, self.regions = {}, {}
        self.contexts, self.queues = set(), set()
        self.numbers = itertools.count(1)

    def get_device_list(self):
        return [Namespace(name=name.encode()) for name in self.adapters]

    def is_fork_initialized(self):
        return self.fork_protection

    def Context(self, name):
        return Context(self, self.adapters[name])

    def PD(self, context):
        return context

    def MR(self, context, length, access, address):
        if context.adapter.pin_errno:
            raise Error("Failed to register a MR", context.adapter.pin_errno)
        if self.before_linux_6_2 and permissions(address) == "r--s":
            raise Error("Failed to register a MR", errno.EFAULT)
        if length > context.adapter.max_mr_size:
            raise Error("Failed to register a MR", errno.EINVAL)
        key = next(self.numbers)
        self.regions[key] = Namespace(
            context=context, start=address, end=address + length, access=access
        )
        return Namespace(lkey=key, rkey=key, close=lambda: self.regions.pop(key, None))

    def CQ(self, context, depth):
        return CompletionQueue(self)

    def QP(self, context, setup):
        pair = QueuePair(self, context, setup)
        self.pairs[pair.qp_num] = pair
        return pair

    def SGE(self, addr, length, lkey):
        return Namespace(addr=addr, length=length, lkey=lkey, close=lambda: None)

    def SendWR(self, wr_id, opcode, count, immediate, entries):
        request = Namespace(close=lambda: None)
        request.set_wr_rdma = lambda rkey, source: vars(request).update(rkey=rkey, source=source)
        return request

    def let_go(self):
        self.holding = False
        for pair in list(self.pairs.values()):
            pair.deliver()


class Context:
    def __init__(self, fabric, adapter):
        self.fabric, self.adapter = fabric, adapter
        self.ports = dict(enumerate(filter(None, [adapter, adapter.second_port]), 1))
        fabric.contexts.add(self)

    def query_device(self):
        return Namespace(
            phys_port_cnt=len(self.ports),
            max_mr_size=self.adapter.max_mr_size,
            max_qp_rd_atom=16,
            max_qp_init_rd_atom=16,
        )

    def query_port(self, number):
        port = self.ports[number]
        return Namespace(
            state=DOWN if not port.up else ACTIVE if port.ethernet or port.sm_lid else INIT,
            link_layer=2 if port.ethernet else 1,
            active_mtu=port.mtu.bit_length() - 8,
            max_msg_sz=port.max_msg_sz,
            lid=port.lid,
            sm_lid=port.sm_lid,
            active_width=port.active_width,
            active_speed=port.active_speed,
        )

    def query_gid_table(self, most):
        return [
            Namespace(
                port_num=number,
                gid_index=index,
                gid_type=kind,
                ndev_ifindex=int(port.ethernet),
                gid_str=partial(IPv6Address(gid).packed.hex, ":", 2),
            )
            for number, port in self.ports.items()
            for index, (gid, kind) in enumerate(port.gids)
            if int(IPv6Address(gid))
        ]

    def close(self):
        self.fabric.contexts.discard(self)
        for key, region in list(self.fabric.regions.items()):
            if region.context is self:
                del self.fabric.regions[key]


class CompletionQueue:
    def __init__(self, fabric):
        self.fabric = fabric
        self.statuses = deque()
        fabric.queues.add(self)

    def poll(self, most):
        count = min(most, len(self.statuses))
        return count, [Namespace(status=self.statuses.popleft()) for _ in range(count)]

    def close(self):
        self.fabric.queues.discard(self)


class QueuePair:
    def __init__(self, fabric, context, setup):
        self.fabric, self.context, self.setup = fabric, context, setup
        self.qp_num = next(fabric.numbers)
        self.held = deque()
        self.failed = False
        self.attributes = None
        self._delivering = threading.Lock()  # `let_go` runs beside the client's threads

    def to_rts(self, attributes):
        port = self.context.ports[attributes.port_num]
        if (port.ethernet or port.grh_required) and not attributes.ah_attr.is_global:
            raise Error("Failed to modify QP state to RTR", errno.EINVAL)
        self.port, self.attributes = port, attributes

    def gid(self):
        address, _ = self.port.gids[self.attributes.ah_attr.gr.sgid_index]
        return IPv6Address(address).packed.hex(":", 2)

    def modify(self, attributes, mask):
        self.failed = True
        self.deliver()

    def post_send(self, request):
        if len(self.held) + len(self.setup.scq.statuses) >= self.setup.cap.max_send_wr:
            raise Error("the send queue is full")
        self.held.append(Namespace(**vars(request.sg_list) | vars(request)))
        if not self.fabric.holding:
            self.deliver()

    def deliver(self):
        with self._delivering:
            while self.held:
                status = self._carry(self.held.popleft())
                self.failed |= bool(status)
                self.setup.scq.statuses.append(status)

    def close(self):
        self.fabric.pairs.pop(self.qp_num, None)

    def _carry(self, read):
        adapter = self.port
        peer = self.fabric.pairs.get(self.attributes.dest_qp_num)
        if self.failed or not adapter.up:
            return FLUSHED
        if not (peer and peer.attributes and peer.port.up):
            return SILENT
        if not (self._addresses(peer) and peer._addresses(self)):
            return SILENT
        if peer.attributes.path_mtu != self.attributes.path_mtu:
            return SILENT
        if not (
            read.length <= adapter.max_msg_sz
            and self._covers(read.lkey, read.addr, read.length)
            and peer._covers(read.rkey, read.source, read.length)
        ):
            return ACCESS_ERROR
        ctypes.memmove(read.addr, read.source, read.length)
        adapter.reads.append(read.length)
        return 0

    def _addresses(self, peer):
        route, theirs = self.attributes.ah_attr, peer.port
        # A queue pair takes packets only from the very LID that it sends to.
        lid = theirs.lid | peer.attributes.ah_attr.src_path_bits % (1 << theirs.lmc)
        return (
            self.port.network == theirs.network
            and (theirs.ethernet or route.dlid == lid)
            and (route.gr.dgid == peer.gid() if route.is_global else not theirs.grh_required)
        )

    def _covers(self, key, start, length):
        region = self.fabric.regions.get(key)
        ours = region and region.context is self.context
        return ours and region.start <= start <= region.end - length
