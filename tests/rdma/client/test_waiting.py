"""Over TCP, a caller that waits receives its own replies."""

import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import ExitStack, closing, contextmanager

import pytest

from slotwise.rdma import PeerError
from slotwise.rdma.client.dispatcher import Dispatcher
from slotwise.rdma.transport.address import Address
from slotwise.rdma.transport.channel import Channel, Deadline
from slotwise.rdma.transport.tcp_link import TcpLink
from tests.interrupts import interrupt, spread
from tests.rdma.client.test_guards import reading, upstream
from tests.rdma.raw_peers import eventually
from tests.rdma.samples import nvfp4_record


def test_a_lone_read_is_not_handed_to_another_thread(tcp, store, records, monkeypatch):
    client, threads = tcp.experts(tcp.expert_server(store)), []
    damage = client._find_damage
    monkeypatch.setattr(
        client, "_find_damage", lambda read: threads.append(threading.get_ident()) or damage(read)
    )
    region = client.register(bytearray(client.record_stride))
    for key in list(records) * 25:
        client.read([key], into=region).wait()
    # A tick that falls between `read` and `wait` does hand one over.
    assert threads.count(threading.get_ident()) > 100


@pytest.mark.parametrize("count", [2, 200], ids=["buffered", "past the window"])
@pytest.mark.parametrize("waited", [0, 1])
def test_reads_that_nobody_waits_for_land(tcp, store, records, count, waited):
    client, keys = tcp.experts(tcp.expert_server(store)), (list(records) * 25)[:count]
    memory = bytearray(count * client.record_stride)
    for transfer in client.read(keys, into=client.register(memory), each=True)[:waited]:
        transfer.wait()
    eventually(lambda: memory == b"".join(records[key] for key in keys))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.integration
def test_ctrl_c_while_sending_or_receiving_keeps_other_reads_right():
    """This server offers no checksums, so nothing else would catch a stream that is out of step."""
    keys = [(0, 0), (0, 1), (1, 2)]
    with reading(upstream(), slots=3) as (client, region):
        started = []

        def work():
            started.extend(client.read(keys, into=region, each=True))
            started[1].wait()

        within = ("slotwise.rdma.client", "slotwise.rdma.transport")
        for at in spread(interrupt(work, None, within), visits=1):
            region.drain()
            region.buffer[:] = bytes(len(region.buffer))
            client.fetch(0, 0)  # the link is up again
            started.clear()
            reached = interrupt(work, at, within)
            for slot, transfer in enumerate(started):
                transfer.wait()
                assert region.record(slot) == nvfp4_record(*keys[slot]), reached[-1]


@pytest.mark.timeout(60)
def test_a_recovery_that_a_second_ctrl_c_interrupts_is_finished(monkeypatch):
    """The first comes with the read in flight but not posted, so only a recovery would send it."""

    def interrupt_once(name):
        method = getattr(Dispatcher, name)

        def interrupted(*_):
            monkeypatch.setattr(Dispatcher, name, method)
            raise KeyboardInterrupt

        monkeypatch.setattr(Dispatcher, name, interrupted)

    with reading(upstream(), timeout=600) as (client, region):
        interrupt_once("_post")
        interrupt_once("reset_links")
        with pytest.raises(KeyboardInterrupt):
            client.read([(0, 1)], into=region)
        record = nvfp4_record(0, 1)
        eventually(lambda: region.buffer[: len(record)] == record)


@contextmanager
def signalled_in_mid_record(handler):
    """A client, and a read whose waiter runs `handler` with half of the record in."""
    main, handled, whole = threading.get_ident(), threading.Event(), b"\0" + nvfp4_record(0, 1)
    memory = bytearray(len(whole) - 1)

    def is_waiting():
        stack = traceback.extract_stack(sys._current_frames()[main])
        return any(frame.name == "wait" for frame in stack)

    def reply(sock, key):
        sock.sendall(whole[:9000])
        if key == (0, 1) and not handled.is_set():
            eventually(lambda: memory[:8999] == whole[1:9000] and is_waiting())
            signal.pthread_kill(main, signal.SIGUSR1)
            handled.wait(20)
        sock.sendall(whole[9000:])

    def handle(*_):
        try:
            handler(client)
        finally:
            handled.set()

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        with reading(upstream(reply)) as (client, _):
            yield client, client.register(memory)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_signal_handlers_timeout_reaches_the_caller_and_loses_no_byte():
    def alarm(client):
        raise TimeoutError("the caller's own")

    with signalled_in_mid_record(alarm) as (client, region):
        transfer = client.read([(0, 1)], into=region)
        with pytest.raises(TimeoutError, match="the caller's own"):
            transfer.wait()
        transfer.wait()
        assert region.record(0) == nvfp4_record(0, 1)


@pytest.mark.timeout(60)
def test_a_signal_handler_may_close_the_client():
    with (
        signalled_in_mid_record(lambda client: client.close()) as (client, region),
        pytest.raises(PeerError, match="the client is closed"),
    ):
        client.read([(0, 1)], into=region).wait()


def test_reads_that_waited_for_a_new_connection_need_no_tick(monkeypatch):
    monkeypatch.setattr(Dispatcher, "poll", lambda self: None)
    asked = []

    def reply(sock, key):
        asked.append(key)
        if len(asked) == 1:
            raise ConnectionError
        sock.sendall(b"\0" + nvfp4_record(*key))

    with reading(upstream(reply)) as (client, region):
        client.read([(0, 1)], into=region).wait()
        assert region.record(0) == nvfp4_record(0, 1)
        assert len(asked) == 2


@pytest.mark.timeout(60)
def test_frequent_signals_do_not_put_off_the_timeout():
    """Each one restarts the waiter's `recv`, as a sampling profiler's would."""
    main, ended = threading.get_ident(), threading.Event()

    def sample():
        while not ended.wait(0.002):
            signal.pthread_kill(main, signal.SIGUSR1)

    with ExitStack() as stack:
        client, region = stack.enter_context(reading(upstream(lambda *_: None), timeout=0.3))
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda *_: 0))
        (sampler := threading.Thread(target=sample)).start()
        stack.callback(sampler.join)
        stack.callback(ended.set)
        with pytest.raises(PeerError, match="timed out"):
            client.read([(0, 1)], into=region).wait()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.integration
def test_a_forked_child_sends_nothing_on_its_parents_connection():
    forked, asked = threading.Event(), []

    def reply(sock, key):
        forked.wait(20)
        asked.append(key)
        sock.sendall(b"\0" + nvfp4_record(*key))

    keys = [(0, 0)] * 20 + [(0, 1)]  # more than prefetches may have in flight
    with reading(upstream(reply), slots=len(keys)) as (client, region):
        transfers = client.read(keys, into=region, prefetch=True, each=True)
        if not (child := os.fork()):
            try:
                transfers[-1].promote()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        forked.set()
        for transfer in transfers:
            transfer.wait()
        assert asked == keys


@pytest.mark.timeout(30)
def test_a_server_that_reads_no_requests_cannot_block_the_sender():
    """Requests are sent under the lock that every timeout needs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        channel = Channel.dial(Address(*listener.getsockname()), Deadline(20), None)
        with closing(TcpLink(channel, lambda read: bytes(64 << 20))) as link:
            with pytest.raises(PeerError, match="the connection failed"):
                link.post([None])
            link.interrupt()
            link.sleep()
