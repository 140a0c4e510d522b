"""One reliable-connected queue pair, for reading or for being read from."""

import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from ipaddress import IPv6Address
from typing import Any

from slotwise.rdma.errors import NoVerbs, PeerError
from slotwise.rdma.protocol import VerbsClientParams
from slotwise.rdma.transport.verbs import pyverbs_api
from slotwise.rdma.transport.verbs.devices import MTUS, REMOTE_READ, Device, Priority

DEPTH = 128
# Stands for a rail that one end cannot use, so that the others keep their indices.
ABSENT = VerbsClientParams(qpn=0, psn=0, gid=bytes(16))

# Fixed by the verbs ABI.
_RC, _RDMA_READ, _STATE_ERROR, _MASK_STATE = 2, 4, 6, 1
_MAX_RD_ATOMIC = 16  # Metrale Engine's value; the handshake cannot negotiate another
_ACK_TIMEOUT = 16  # 4.096 us * 2**16 = 0.27 s a try
_RETRIES = 6  # with 7, Soft-RoCE never gives up on a silent peer
_DRAIN_SECONDS = 0.5


class QueuePair:
    """Raises `NoVerbs` if the device fails. It uses the local GID that is nearest to `peers`."""

    def __init__(self, device: Device, peers: Sequence[IPv6Address], depth: int = DEPTH) -> None:
        self.device = device
        self.port = device.port()
        self.gid = self.port.gid(peers)
        self._verbs = verbs = pyverbs_api.load()
        self._outstanding = 0
        with ExitStack() as on_failure:
            try:
                self._cq = verbs.CQ(device.context, depth)
                on_failure.callback(self._cq.close)
                capacity = verbs.QPCap(max_send_wr=depth, max_recv_wr=1)
                setup = verbs.QPInitAttr(qp_type=_RC, scq=self._cq, rcq=self._cq, cap=capacity)
                self._qp = verbs.QP(device.domain, setup)
            except verbs.Error as error:
                raise NoVerbs(f"{device.name} cannot make a queue pair: {error}") from None
            on_failure.pop_all()
        self.params = VerbsClientParams(
            self._qp.qp_num, secrets.randbits(24), self.gid.address.packed
        )
        # Posting copies a request, so one serves for all: making one costs more than posting it.
        self._entry = verbs.SGE(0, 0, 0)
        self._request = verbs.SendWR(0, _RDMA_READ, 1, 0, [self._entry])
        self._request.close()  # frees its own copy of the entry
        self._request.sg_list = self._entry

    def connect(
        self, peer: VerbsClientParams, mtu: int, lid: int, priority: Priority, *, readable: bool
    ) -> None:
        """`mtu` and `lid` are the peer's."""
        if mtu not in MTUS:
            raise PeerError(f"the peer's MTU is {mtu}, which verbs do not have")
        verbs, limits, gid = self._verbs, self.device.limits, IPv6Address(peer.gid)
        if reason := self.port.why_unreachable(gid, lid):
            raise NoVerbs(f"{self.device.name} {reason}")
        self.mtu = min(mtu, self.port.mtu)
        attributes = verbs.QPAttr()
        attributes.port_num = self.port.number
        attributes.qp_access_flags = REMOTE_READ if readable else 0
        attributes.path_mtu = MTUS.index(self.mtu) + 1
        attributes.dest_qp_num = peer.qpn & 0xFFFFFF
        attributes.rq_psn, attributes.sq_psn = peer.psn & 0xFFFFFF, self.params.psn
        attributes.max_rd_atomic = min(_MAX_RD_ATOMIC, limits.max_qp_init_rd_atom)
        attributes.max_dest_rd_atomic = min(_MAX_RD_ATOMIC, limits.max_qp_rd_atom)
        attributes.timeout, attributes.retry_cnt = _ACK_TIMEOUT, _RETRIES
        attributes.rnr_retry, attributes.min_rnr_timer = 7, 12
        # Hex groups only: pyverbs cannot parse the dotted form of an IPv4-mapped address.
        destination = verbs.GID(peer.gid.hex(":", 2))
        traffic_class, service_level = priority
        route = verbs.GlobalRoute(
            dgid=destination, sgid_index=self.gid.number, hop_limit=64, traffic_class=traffic_class
        )
        # InfiniBand gets a global route header too, since a virtual function needs one.
        attributes.ah_attr = verbs.AHAttr(
            dlid=lid, port_num=self.port.number, sl=service_level, is_global=1, gr=route
        )
        try:
            self._qp.to_rts(attributes)
        except verbs.Error as error:
            raise NoVerbs(
                f"{self.device.name} cannot reach {gid.ipv4_mapped or gid}: {error}"
            ) from None

    def post_read(self, target: int, length: int, lkey: int, source: int, rkey: int) -> None:
        entry, request = self._entry, self._request
        entry.addr, entry.length, entry.lkey = target, length, lkey
        request.set_wr_rdma(rkey, source)
        try:
            self._qp.post_send(request)
        except self._verbs.Error as error:
            raise NoVerbs(f"cannot post a read: {error}") from None
        self._outstanding += 1

    def poll(self) -> list[Any]:
        """Completions, in the order of posting. Never blocks: pyverbs would keep the GIL."""
        try:
            count, completions = self._cq.poll(DEPTH)
        except self._verbs.Error as error:
            raise NoVerbs(f"cannot poll: {error}") from None
        self._outstanding -= count
        return completions

    def close(self) -> None:
        """Fails, drains and destroys the queue pair. After that none of its reads can write."""
        # A device too broken to drain, or to destroy anything, writes nothing either.
        with suppress(self._verbs.Error, NoVerbs):
            if self._outstanding:
                self._qp.modify(self._verbs.QPAttr(qp_state=_STATE_ERROR), _MASK_STATE)
                deadline = time.monotonic() + _DRAIN_SECONDS
                while self._outstanding and time.monotonic() < deadline:
                    if not self.poll():
                        time.sleep(0.001)
        self._outstanding = 0  # so that a second `close` touches nothing that is freed
        with suppress(self._verbs.Error):
            self._qp.close()
            self._cq.close()
        entry, self._entry = self._entry, None
        if entry:  # pyverbs never frees it by itself, and aborts if it is closed twice
            entry.close()
