"""The CUDA arena's ordering, on the strict device, with compute on two streams."""

import random
from functools import partial

import pytest
import torch

from slotwise.rdma import ExpertCache
from slotwise.rdma.expert_cache import arena as arenas
from tests.interrupts import interrupt
from tests.rdma.scripted_client import ScriptedClient

pytestmark = pytest.mark.cuda

LAYERS, EXPERTS, SLOTS, STAGING = 3, 6, 5, 3


@pytest.fixture(autouse=True)
def _little_staging(monkeypatch):
    monkeypatch.setattr(arenas, "STAGING_BYTES", STAGING * ScriptedClient.record_stride)


def visit_layers(device, seed, interrupted=False):
    """Each kernel must see its own record. The host waits for none of them until the end."""
    dice, client = random.Random(seed), ScriptedClient(LAYERS, EXPERTS, send_at_once=seed % 2)
    with torch.device("meta"):  # staging stays on the host, whatever torch's default
        cache = ExpertCache(client, SLOTS, device)
    compute_streams, seen = [torch.cuda.current_stream(device), torch.cuda.Stream(device)], []

    for step in range(100):
        layer = step % LAYERS

        def compute(wave, layer=layer):
            assert len(client.open) <= STAGING
            for expert, slot in wave.items():
                seen.append((cache.records[slot].clone(), [layer, expert]))

        uses = dict.fromkeys(dice.sample(range(EXPERTS), 4), 1)
        guesses = [((layer + 1) % LAYERS, e) for e in dice.sample(range(EXPERTS), 3)]
        with torch.cuda.stream(dice.choice(compute_streams)):
            visit = partial(cache.visit, layer, uses, compute, guesses)
            if interrupted:
                interrupt(visit, dice.randrange(500))
            visit()
    torch.cuda.synchronize(device)
    assert len(seen) >= 400
    assert [record.tolist() for record, _ in seen] == [expected for _, expected in seen]


@pytest.mark.parametrize("seed", range(10))
def test_every_kernel_sees_its_own_record(device, seed):
    visit_layers(device, seed)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seed", range(4))
def test_and_does_so_after_an_interrupt_at_any_point(device, seed):
    visit_layers(device, seed, interrupted=True)


@pytest.mark.parametrize(
    ("wait", "fault"),
    [("Stream.wait_event", "another stream"), ("Event.synchronize", "pinned memory")],
)
def test_a_missing_wait_is_noticed(device, strict_cuda, monkeypatch, wait, fault):
    monkeypatch.setattr(f"torch.cuda.{wait}", lambda *_: None)
    with strict_cuda.expecting(fault):
        try:
            visit_layers(device, seed=0)
        finally:
            torch.cuda.synchronize(device)
