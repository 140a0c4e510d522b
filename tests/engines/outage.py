"""A shard's only server, killed under a running engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from tests.rdma.hosts import ServerProcess

BEGAN, GOES_ON, ENDED = "has been unavailable", "is still unavailable", "is back after"


@contextmanager
def on_two_shards(model, store, **options):
    """The model with its experts on two servers' processes, and the second of those."""
    with ExitStack() as stack:
        shards = [
            stack.enter_context(ServerProcess("serve-experts", store, f"--shard={index}/2"))
            for index in range(2)
        ]
        options |= {"experts": [shard.address for shard in shards]}
        yield replace(model, options=model.options | options), shards[1]


def wait_in_an_outage(server, shard, request, until):
    """Kills `shard`, starts `request`, and returns its future when the engine next logs `until`."""
    before = server._log.read_text().count(until)
    shard.kill()
    thread = ThreadPoolExecutor(1)
    reply = thread.submit(request)
    thread.shutdown(wait=False)
    while server._log.read_text().count(until) == before:
        assert not reply.done(), reply.result()
        time.sleep(0.2)
    return reply
