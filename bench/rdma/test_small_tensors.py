"""A checkpoint of 100,000 tensors of 16 KiB, from a server in another process.

Figures are ratios of times, each the median of 5 taken in turn, so lower is better. "Transfer" is
planning the reads and landing the bytes in new memory; "load" also makes the torch tensors.
"One read a tensor" waits for each read before it sends the next, and is timed once, on a
tenth of the tensors.
"""

import statistics
import time
from itertools import islice

from bench.rdma.far_end import TENSOR_BYTES, TENSORS, far_end
from slotwise.rdma import WeightClient
from slotwise.rdma.link import Read
from slotwise.rdma.memory import own_pages


def seconds(work):
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result  # freeing it is not part of the work
    return elapsed


def transfer(client):
    return client._transfer(list(client.tensors.values()))


def one_read_a_tensor(client, count):
    memory = client._register(own_pages(count * TENSOR_BYTES))
    for index, tensor in enumerate(islice(client.tensors.values(), count)):
        read = Read(0, tensor.offset_in_shard, tensor.len, memory, index * TENSOR_BYTES)
        client._pump.submit([read]).wait()
    return memory


def test_small_tensors(report):
    with far_end() as far:
        address = far.ask("weights")
        with WeightClient(address, "many") as many, WeightClient(address, "one") as one:
            works = [one.load, lambda: transfer(many), many.load]
            runs = [[seconds(work) for work in works] for _ in range(6)][1:]
            singly = 10 * seconds(lambda: one_read_a_tensor(many, TENSORS // 10))
    whole, moved, loaded = map(statistics.median, zip(*runs, strict=True))
    work, peer = f"100,000 tensors of 16 KiB, {many.transport}", "the same bytes as one tensor"
    details = {"seconds": round(moved, 3), "peer_seconds": round(whole, 3)}
    report(f"{work}: transfer time", moved / whole, "x", peer=peer, at_most=1.25, **details)
    report(f"{work}: load time", loaded / whole, "x", peer=peer, seconds=round(loaded, 3))
    details["peer_seconds"] = round(singly, 3)
    report(f"{work}: transfer time", moved / singly, "x", peer="one read a tensor", **details)
