"""RDMA devices: choosing them, their ports and their GIDs, and registering memory.

A rail is one device at each end of a connection. Reads are striped over all rails.
"""

import ctypes
import errno
import logging
import mmap
import os
import re
import resource
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv6Address, IPv6Network
from numbers import Integral
from typing import Any, NamedTuple, Self

from slotwise.rdma import protocol
from slotwise.rdma.errors import NoVerbs
from slotwise.rdma.transport.verbs import pyverbs_api

Priority = tuple[int, int]  # traffic class, service level

MTUS = (256, 512, 1024, 2048, 4096)  # verbs numbers them from 1
_FORM = "DEVICE[:PORT][,gid=INDEX][,mtu=BYTES][,tc=CLASS][,sl=LEVEL]"
_RAIL = re.compile(
    r"(?P<name>[\w.-]+)(?::(?P<port>\d{1,3}))?(?P<options>(?:,(?:gid|mtu|tc|sl)=\d{1,4})*)"
)
_IPV4_HOST_BITS, _IPV6_HOST_BITS = 8, 64  # a GID has no prefix length, so assume a /24 or a /64
# Fixed by the verbs ABI; pyverbs moved its names for them between releases.
LOCAL_WRITE, REMOTE_READ = 1, 4
_RELAXED_ORDERING = 1 << 20  # optional: libibverbs and drivers that lack it drop it
_PORT_DOWN, _PORT_ACTIVE, _ETHERNET, _ROCE_V2, _FORK_ENABLED = 1, 4, 2, 2, 1
_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}  # by `active_width`
_LANE_GBPS = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100}  # by `active_speed`
_MAX_GIDS = 1024
_LONGEST_PIECE = 1 << 62
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # advice that Python's mmap module has no name for
log = logging.getLogger("slotwise.rdma")


class RailSpec(NamedTuple):
    """A rail as the user names it. Fields that are None are chosen automatically."""

    name: str
    port: int | None = None
    gid: int | None = None
    mtu: int | None = None
    tc: int | None = None
    sl: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _RAIL.fullmatch(re.sub(r"\s*,\s*", ",", text.strip()))
        if not match:
            raise ValueError(f"{text!r} is not a rail: write {_FORM}")
        options = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", match["options"])}
        if options.get("mtu", MTUS[0]) not in MTUS:
            raise ValueError(f"{text!r}: an MTU is one of {', '.join(map(str, MTUS))}")
        check_priority(options.get("tc"), options.get("sl"))
        return cls(match["name"], int(match["port"]) if match["port"] else None, **options)

    def with_defaults(self, traffic_class: int | None, service_level: int | None) -> Self:
        return self._replace(
            tc=traffic_class if self.tc is None else self.tc,
            sl=service_level if self.sl is None else self.sl,
        )

    def priority(self, traffic_class: int = 0, service_level: int = 0) -> Priority:
        """This end's settings where the user gave them, and otherwise the peer's."""
        spec = self.with_defaults(traffic_class, service_level)
        return int(spec.tc or 0), int(spec.sl or 0)


def parse_rails(rails: Sequence[str]) -> list[RailSpec]:
    specs = [RailSpec.parse(rail) for rail in ([rails] if isinstance(rails, str) else rails)]
    if len(specs) > protocol.MAX_RAILS:
        raise ValueError(f"{len(specs)} rails are over the limit of {protocol.MAX_RAILS}")
    return specs


def check_priority(traffic_class: int | None, service_level: int | None) -> None:
    for name, value, most in (
        ("traffic class", traffic_class, protocol.MAX_TRAFFIC_CLASS),
        ("service level", service_level, protocol.MAX_SERVICE_LEVEL),
    ):
        if value is not None and not (isinstance(value, Integral) and 0 <= int(value) <= most):
            raise ValueError(f"a {name} is a whole number from 0 to {most}, not {value!r}")


class Gid(NamedTuple):
    number: int  # in the port's table
    address: IPv6Address
    is_local: bool  # whether it is in our network namespace; the table lists other containers' too

    def rank(self, peers: Sequence[IPv6Address]) -> tuple[int, ...]:
        """A sort key. The lowest is best for reaching one of `peers`, or anyone if it is empty."""
        return not self.is_local, *min(
            _distance(self.address, peer) for peer in peers or [self.address]
        )


class Port(NamedTuple):
    """A snapshot of an active port."""

    number: int
    gids: list[Gid]
    mtu: int
    max_message: int
    gbps: float
    lid: int  # 0 on RoCE
    sm_lid: int  # the subnet manager's

    @property
    def link_layer(self) -> str:
        return "InfiniBand" if self.lid else "RoCE"

    def gid(self, peers: Sequence[IPv6Address] = ()) -> Gid:
        """The best GID to reach any of `peers` from."""
        return min(self.gids, key=lambda gid: gid.rank(peers))

    def why_unreachable(self, gid: IPv6Address, lid: int) -> str | None:
        """Why this port cannot connect to that address, if the addresses alone show it."""
        if not self.lid:
            return "is RoCE, and its peer is InfiniBand" if lid else None
        if not lid:
            return "is InfiniBand, and its peer has no LID"
        ours, theirs = subnet_prefix(self.gid().address), subnet_prefix(gid)
        if ours != theirs:  # crossing a router takes a path record, which verbs cannot ask for
            return f"is on the InfiniBand subnet {ours}, and its peer is on {theirs}"
        return None


class Device:
    """An open device and its protection domain. It outlives connections, and so do its regions.

    A device with no working port raises `NoVerbs`. `first_port` is the port's state on opening.
    """

    def __init__(self, spec: RailSpec) -> None:
        self.name = spec.name
        self.spec = spec
        self._verbs = pyverbs_api.load()
        with ExitStack() as on_failure:
            try:
                self.context = self._verbs.Context(name=spec.name)
                on_failure.callback(self.close)
                self.domain = self._verbs.PD(self.context)
                self.limits = self.context.query_device()
            except self._verbs.Error as error:
                raise NoVerbs(f"cannot open {spec.name}: {error}") from None
            self.first_port = self.port()
            on_failure.pop_all()

    def port(self) -> Port:
        """Each connection queries the port again, since links and addresses come and go."""
        spec = self.spec
        numbers = range(1, self.limits.phys_port_cnt + 1) if spec.port is None else [spec.port]
        reason = "has no active port"
        try:
            states = [(number, self.context.query_port(number)) for number in numbers]
            # RoCE goes first, since every peer speaks it.
            for number, state in sorted(states, key=lambda each: each[1].link_layer != _ETHERNET):
                roce, active = state.link_layer == _ETHERNET, state.state == _PORT_ACTIVE
                has_lid = active and 0 < state.lid <= protocol.MAX_LID
                if not (roce or has_lid) and state.state != _PORT_DOWN:
                    reason = "has no LID: on InfiniBand, a subnet manager must give it one"
                elif active:
                    wanted = spec.gid if roce else spec.gid or 0
                    if gids := self._gids(number, wanted, roce):
                        mtu = min(MTUS[state.active_mtu - 1], spec.mtu or MTUS[-1])
                        lids = (0, 0) if roce else (state.lid, state.sm_lid)
                        return Port(number, gids, mtu, state.max_msg_sz, _gbps(state), *lids)
                    reason = "has no RoCE v2 GID" if wanted is None else f"has no GID {wanted}"
        except self._verbs.Error as error:
            reason = f"cannot be queried: {error}"
        raise NoVerbs(f"{self.name} {reason}")

    def register(self, address: int, length: int, access: int, needed: int) -> Any:
        """Pins memory. `needed` is all that the caller is about to pin, for the error message."""
        writable = access & LOCAL_WRITE
        if writable and (address | length) % mmap.PAGESIZE and self._is_fork_protected():
            raise ValueError(
                "fork protection is on, so a registered buffer must start and end on a page "
                "boundary, as mmap.mmap(-1, size) does; a child would lose its neighbours"
            )
        pinned, limit = _pinned_bytes(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if limit == resource.RLIM_INFINITY or needed <= limit:
            _fault_in(address, length, _POPULATE_WRITE if writable else _POPULATE_READ)
        try:
            # Nobody looks at a READ's bytes before its completion, so their order is free.
            return self._verbs.MR(self.domain, length, access | _RELAXED_ORDERING, address=address)
        except self._verbs.Error as error:
            code = getattr(error, "error_code", None)
            if code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
                raise OSError(_memlock_advice(needed, pinned, limit)) from None
            raise OSError(code, f"{self.name} cannot register {length} bytes: {error}") from None

    def close(self) -> None:
        self.context.close()  # and with it the domain and every region

    def _gids(self, port: int, index: int | None, roce: bool) -> list[Gid]:
        """The GID at `index`, or else those of RoCE v2."""
        gids = []
        for entry in self.context.query_gid_table(_MAX_GIDS):
            wanted = entry.gid_type == _ROCE_V2 if index is None else entry.gid_index == index
            if wanted and entry.port_num == port:
                address = IPv6Address(entry.gid_str())
                is_local = not roce or in_our_namespace(address, entry.ndev_ifindex)
                gids.append(Gid(entry.gid_index, address, is_local))
        return gids

    def _is_fork_protected(self) -> bool:
        """Whether libibverbs keeps whole registered pages from a forked child."""
        asked = {"RDMAV_FORK_SAFE", "IBV_FORK_SAFE"} & os.environ.keys()
        return bool(asked) or self._verbs.is_fork_initialized() == _FORK_ENABLED


class Devices(list[Device]):
    """Open devices that threads share. pyverbs crashes on a closed one, so use `lock`."""

    def __init__(self, why_empty: str | None = None) -> None:
        self.why_empty = why_empty
        self.lock = threading.Lock()

    def close(self) -> None:
        with self.lock:
            while self:
                self.pop().close()


def open_devices(specs: Sequence[RailSpec]) -> Devices:
    """The named devices, or else the best that are up. Raises `NoVerbs` if there are none."""
    devices, reasons = _try_opening(specs) if specs else find_devices()
    if len(devices) < max(len(specs), 1):
        devices.close()
        raise NoVerbs("; ".join(reasons))
    return devices


def find_devices() -> tuple[Devices, list[str]]:
    """Opens the best devices that are up, and says what is wrong with each that is not."""
    devices, reasons = _try_opening(())
    best = _best_first(devices)[: protocol.MAX_RAILS]
    if left_out := [device for device in devices if device not in best]:
        for device in left_out:
            device.close()
        log.warning(
            "using %d of this host's %d RDMA devices, and leaving out %s: "
            "choose others with --rail or rails=",
            len(best),
            len(devices),
            ", ".join(device.name for device in left_out),
        )
    # A peer that knows only RoCE takes the first rails.
    devices[:] = sorted(best, key=lambda device: (bool(device.first_port.lid), device.name))
    return devices, reasons


def piece_bytes(devices: Sequence[Device]) -> int:
    """The most, in whole pages, that each of `devices` registers as one region."""
    most = min([_LONGEST_PIECE, *(device.limits.max_mr_size for device in devices)])
    return max(most - most % mmap.PAGESIZE, mmap.PAGESIZE)


def subnet_prefix(gid: IPv6Address) -> IPv6Network:
    return IPv6Network((gid, _IPV6_HOST_BITS), strict=False)


def in_our_namespace(address: IPv6Address, interface: int) -> bool:
    """Tries to bind the address. Interface numbers cannot tell, since namespaces reuse them."""
    ipv4 = address.ipv4_mapped
    try:
        with socket.socket(socket.AF_INET if ipv4 else socket.AF_INET6) as sock:
            sock.bind((str(ipv4), 0) if ipv4 else (str(address), 0, 0, interface))
    except OSError:
        return False
    return True


def _distance(ours: IPv6Address, theirs: IPv6Address) -> tuple[int, ...]:
    """Prefers, in order: the same kind of address, a routable one, one subnet, IPv4, nearness."""
    link_local, ipv6 = kind = _kind(ours)
    differing = int(ours) ^ int(theirs)
    routed = differing >> (_IPV6_HOST_BITS if ipv6 else _IPV4_HOST_BITS) > 0
    return kind != _kind(theirs), link_local, routed, ipv6, differing


def _kind(address: IPv6Address) -> tuple[bool, bool]:
    return (address.ipv4_mapped or address).is_link_local, address.ipv4_mapped is None


def _try_opening(specs: Sequence[RailSpec]) -> tuple[Devices, list[str]]:
    """Opens the named devices, or else all of them, and gives a reason for each that fails."""
    verbs, names = pyverbs_api.load(), []
    with suppress(verbs.Error):  # a kernel without the RDMA modules
        names = sorted(device.name.decode() for device in verbs.get_device_list())
    if not names:
        raise NoVerbs("this host has no RDMA device")
    if unknown := [spec.name for spec in specs if spec.name not in names]:
        raise NoVerbs(f"this host has no RDMA device {unknown[0]}, only {', '.join(names)}")
    devices, reasons = Devices(), []
    with ExitStack() as on_failure:
        on_failure.callback(devices.close)
        for spec in specs or map(RailSpec, names):
            try:
                devices.append(Device(spec))
            except NoVerbs as error:
                reasons.append(str(error))
        on_failure.pop_all()
    return devices, reasons


def _best_first(devices: Sequence[Device]) -> list[Device]:
    """Sorts by speed, but puts each fabric's fastest first: a peer may be on that fabric alone."""
    by_speed = sorted(devices, key=lambda device: (-device.first_port.gbps, device.name))
    fastest: dict[object, Device] = {}
    for device in by_speed:
        port = device.first_port
        fabric = (subnet_prefix(port.gid().address), port.sm_lid) if port.lid else port.link_layer
        fastest.setdefault(fabric, device)
    return sorted(by_speed, key=lambda device: device not in fastest.values())


def _gbps(state: Any) -> float:
    return _LANES.get(state.active_width, 0) * _LANE_GBPS.get(state.active_speed, 0)


def _fault_in(address: int, length: int, advice: int) -> None:
    """Does the slow part of pinning through ctypes, which releases the GIL. Failure is harmless."""
    lead = address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(address - lead), ctypes.c_size_t(length + lead), advice
    )


def _pinned_bytes() -> int:
    with open("/proc/self/status") as status:
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith("VmPin:"))


def _memlock_advice(needed: int, pinned: int, limit: int) -> str:
    kib = ((needed + pinned) >> 10) + 4096  # queues and rounding to pages count too
    return (
        f"cannot pin {needed} bytes for RDMA under a memlock limit of {limit} bytes: "
        f"run `ulimit -l {kib}` or `ulimit -l unlimited` first"
    )
