"""RDMA devices: finding them and their ports, and registering memory."""

import ctypes
import errno
import logging
import mmap
import os
import resource
from collections.abc import Sequence
from contextlib import ExitStack
from ipaddress import IPv6Address
from typing import Any, NamedTuple

from slotwise.rdma import protocol
from slotwise.rdma.errors import NoVerbs
from slotwise.rdma.transport.verbs import pyverbs_api
from slotwise.rdma.transport.verbs.gids import Gid, in_our_namespace, subnet_prefix
from slotwise.rdma.transport.verbs.rail_spec import MTUS, RailSpec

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


class Port(NamedTuple):
    """How to reach the network through a device, just now."""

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
        """The best one to reach any of `peers` from."""
        return min(self.gids, key=lambda gid: gid.rank(peers))

    def why_unreachable(self, gid: IPv6Address, lid: int) -> str | None:
        """What their addresses alone say against connecting this port to another."""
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

    One with no working port is not opened. `first_port` is the port as it was on opening.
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
            except self._verbs.Error as fault:
                raise NoVerbs(f"cannot open {spec.name}: {fault}") from None
            self.first_port = self.port()
            on_failure.pop_all()

    def port(self) -> Port:
        """Asked afresh for each connection, since links and addresses come and go."""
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
        except self._verbs.Error as fault:
            reason = f"cannot be queried: {fault}"
        raise NoVerbs(f"{self.name} {reason}")

    def register(self, address: int, length: int, access: int, needed: int) -> Any:
        """Pin memory. `needed` is all that the caller is about to pin, for the error message."""
        if access & LOCAL_WRITE and (address | length) % mmap.PAGESIZE and self._hides_pages():
            raise ValueError(
                "fork protection is on, so a registered buffer must start and end on a page "
                "boundary, as mmap.mmap(-1, size) does; a child would lose its neighbours"
            )
        pinned, limit = _pinned_bytes(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if limit == resource.RLIM_INFINITY or needed <= limit:
            _fault_in(address, length, _POPULATE_WRITE if access & LOCAL_WRITE else _POPULATE_READ)
        try:
            # Nobody looks at a READ's bytes before its completion, so their order is free.
            return self._verbs.MR(self.domain, length, access | _RELAXED_ORDERING, address=address)
        except self._verbs.Error as fault:
            code = getattr(fault, "error_code", None)
            if code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
                raise OSError(_memlock_advice(needed, pinned, limit)) from None
            raise OSError(code, f"{self.name} cannot register {length} bytes: {fault}") from None

    def close(self) -> None:
        self.context.close()  # and with it the domain and every region

    def _gids(self, port: int, index: int | None, roce: bool) -> list[Gid]:
        """The GID at `index`, or else those of RoCE v2."""
        gids = []
        for entry in self.context.query_gid_table(_MAX_GIDS):
            wanted = entry.gid_type == _ROCE_V2 if index is None else entry.gid_index == index
            if wanted and entry.port_num == port:
                address = IPv6Address(entry.gid_str())
                ours = not roce or in_our_namespace(address, entry.ndev_ifindex)
                gids.append(Gid(entry.gid_index, address, ours))
        return gids

    def _hides_pages(self) -> bool:
        """Whether libibverbs keeps whole registered pages from a forked child."""
        asked = {"RDMAV_FORK_SAFE", "IBV_FORK_SAFE"} & os.environ.keys()
        return bool(asked) or self._verbs.is_fork_initialized() == _FORK_ENABLED


def open_devices(specs: Sequence[RailSpec]) -> list[Device]:
    """The named devices, or else the best that are up. Raises `NoVerbs` if there are none."""
    if not specs:
        devices, reasons = find_devices()
        if not devices:
            raise NoVerbs("; ".join(reasons))
        return devices
    names = _device_names()
    if unknown := [spec.name for spec in specs if spec.name not in names]:
        raise NoVerbs(f"this host has no RDMA device {unknown[0]}, only {', '.join(names)}")
    devices = []
    with ExitStack() as on_failure:
        for spec in specs:
            devices.append(device := Device(spec))
            on_failure.callback(device.close)
        on_failure.pop_all()
    return devices


def find_devices() -> tuple[list[Device], list[str]]:
    """Open the best devices that are up, and say what is wrong with each that is not."""
    devices, reasons = [], []
    with ExitStack() as on_failure:
        for name in _device_names():
            try:
                devices.append(device := Device(RailSpec(name)))
                on_failure.callback(device.close)
            except NoVerbs as fault:
                reasons.append(str(fault))
        on_failure.pop_all()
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
    return sorted(best, key=lambda device: (bool(device.first_port.lid), device.name)), reasons


def piece_bytes(devices: Sequence[Device]) -> int:
    """The most, in whole pages, that each of `devices` registers as one region."""
    most = min([_LONGEST_PIECE, *(device.limits.max_mr_size for device in devices)])
    return max(most - most % mmap.PAGESIZE, mmap.PAGESIZE)


def _device_names() -> list[str]:
    verbs = pyverbs_api.load()
    try:
        names = sorted(device.name.decode() for device in verbs.get_device_list())
    except verbs.Error:  # a kernel without the RDMA modules
        names = []
    if not names:
        raise NoVerbs("this host has no RDMA device")
    return names


def _best_first(devices: Sequence[Device]) -> list[Device]:
    """By speed, but each fabric's fastest leads: a peer may be on that fabric alone."""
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
    """Do the slow part of pinning through ctypes, which lets go of the GIL. Failing is harmless."""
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
