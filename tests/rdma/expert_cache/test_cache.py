import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from slotwise.rdma import ExpertCache, ExpertClient, ExpertServer, PeerError
from tests.rdma.scripted_client import ScriptedClient

LAYERS, EXPERTS = 4, 8


class Rig:
    def __init__(self, slots, **options):
        self.client = ScriptedClient(LAYERS, EXPERTS, **options)
        self.cache = ExpertCache(self.client, slots)

    def visit(self, layer, experts, guesses=(), meanwhile=lambda: None):
        """The experts in the order that they were computed, each checked against its slot."""
        computed = []

        def compute(wave):
            meanwhile()
            assert self.cache.records[[*wave.values()]].tolist() == [[layer, e] for e in wave]
            computed.extend(wave)

        uses = experts if isinstance(experts, dict) else dict.fromkeys(experts, 1)
        self.cache.visit(layer, uses, compute, guesses)
        assert sorted(computed) == sorted(experts)
        return computed

    def reads(self):
        return [read.key for read in self.client.reads]


def test_a_resident_expert_is_read_once_and_uses_count_tokens():
    rig = Rig(4)
    rig.visit(0, {1: 3, 2: 1})
    rig.visit(0, {1: 2, 5: 2})
    assert rig.reads() == [(0, 1), (0, 2), (0, 5)]
    assert rig.cache.counters()._asdict() == {"uses": 8, "reads": 3, "demand_misses": 6}


def test_only_a_record_that_has_yet_to_land_is_waited_for(monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(step=0.25).__next__)
    monkeypatch.setattr("slotwise.rdma.expert_cache.cache.time", clock)
    rig = Rig(8)
    rig.visit(0, {1: 3, 2: 1}, guesses=[(1, 3)])
    assert rig.cache.waits() == (2, 0.5)
    rig.client.land_all()
    rig.visit(1, [3], guesses=[(2, 4)])
    assert rig.cache.waits() == (2, 0.5)
    rig.visit(2, [4])
    assert rig.cache.waits() == (3, 0.75)


def test_a_demand_joins_the_prefetch_in_flight_and_promotes_it():
    rig = Rig(4)
    rig.visit(0, [0], guesses=[(1, 3), (1, 3)])
    [guess] = rig.client.open
    assert guess.prefetch
    rig.visit(1, [3])
    assert not guess.prefetch
    assert rig.reads() == [(0, 0), (1, 3)]
    assert rig.cache.counters().demand_misses == 1


def test_demand_is_asked_for_before_guesses_and_resident_experts_compute_meanwhile():
    rig = Rig(8)
    rig.visit(0, [7])
    in_flight = []
    order = rig.visit(0, [1, 2, 7], [(1, 0)], lambda: in_flight.append(len(rig.client.open)))
    assert order == [7, 1, 2]
    assert in_flight == [3, 2, 1]
    assert [read.prefetch for read in rig.client.reads[1:]] == [False, False, True]


def test_a_layer_makes_one_call_for_demand_and_one_for_guesses_and_residents_are_one_wave():
    rig, waves = Rig(8), []
    rig.visit(0, [1, 2, 3], [(1, 0), (1, 1)])
    assert rig.client.calls == [(3, False), (2, True)]
    rig.cache.visit(0, {1: 1, 2: 1, 3: 1}, waves.append)
    assert [list(wave) for wave in waves] == [[1, 2, 3]]


def test_a_record_is_prepared_once_and_never_used_half_prepared():
    interrupts, seen = [KeyboardInterrupt], []

    def prepare(record):
        record[0] += 100
        if interrupts:
            raise interrupts.pop()
        record[1] += 100

    cache = ExpertCache(ScriptedClient(LAYERS, EXPERTS), 2, prepare=prepare)
    with pytest.raises(KeyboardInterrupt):
        cache.visit(1, {2: 1}, seen.append)
    for _ in range(2):
        cache.visit(1, {2: 1}, lambda wave: seen.append(cache.records[wave[2]].tolist()))
    assert seen == [[101, 102]] * 2


@pytest.mark.parametrize(
    ("layer", "experts", "guesses"),
    [(-1, [], []), (LAYERS, [0], []), (0, [-1], []), (0, [EXPERTS], []), (0, [0], [(1, -1)])],
)
def test_an_expert_that_the_store_lacks_is_refused_before_any_read(layer, experts, guesses):
    rig = Rig(2)
    with pytest.raises(ValueError, match="4 MoE layers of 8 experts, so no layer"):
        rig.visit(layer, experts, guesses)
    assert rig.cache.counters() == (0, 0, 0)


def test_a_cache_with_no_slot_is_refused():
    with pytest.raises(ValueError, match="at least one slot"):
        Rig(0)


def test_an_unsent_wrong_guess_is_withdrawn():
    rig = Rig(4, send_at_once=False)
    rig.visit(0, [0], guesses=[(1, 1), (1, 2)])
    rig.visit(1, [2])
    assert rig.reads() == [(0, 0), (1, 2)]
    assert rig.cache.counters().reads == 2


def test_a_guess_does_not_evict_a_better_one():
    rig = Rig(3)
    rig.visit(0, [0], [(1, expert) for expert in range(EXPERTS)], rig.client.land_all)
    assert rig.reads() == [(0, 0), (1, 0), (1, 1)]


@pytest.mark.parametrize("slots", [1, 3])
def test_more_experts_than_slots_go_in_waves_with_one_read_each(slots):
    rig = Rig(slots)
    rig.visit(2, range(EXPERTS))
    assert rig.reads() == [(2, expert) for expert in range(EXPERTS)]


def test_a_cycle_one_longer_than_the_cache_still_hits():
    """LRU would miss every time."""
    rig = Rig(LAYERS - 1)
    for step in range(20 * LAYERS):
        rig.visit(step % LAYERS, [0])
    assert rig.cache.counters().reads <= 0.4 * 20 * LAYERS


def test_an_expert_that_falls_out_of_use_gives_way():
    rig = Rig(2)
    for experts in [[0]] * 50 + [[1], [2]] * 10:
        rig.visit(0, experts)
    before = rig.reads()
    rig.visit(0, [1, 2])
    assert rig.reads() == before


def test_a_failed_guess_is_harmless_and_is_read_again_on_demand():
    rig = Rig(4)
    rig.client.failing = {(1, 1), (1, 2)}
    rig.visit(0, [0], guesses=[(1, 1), (1, 2)])
    rig.client.land_all()
    rig.client.failing = set()
    rig.visit(1, [1])
    assert rig.reads().count((1, 1)) == 2


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_landings_and_faults_gives_the_right_records_and_loses_no_slot(seed):
    dice = random.Random(seed)
    slots = dice.randint(1, EXPERTS)
    rig = Rig(slots, send_at_once=False)

    def network():
        for read in list(rig.client.open):
            read.sent |= dice.random() < 0.5
            if read.sent and dice.random() < 0.3:
                read.land()
        if dice.random() < 0.02:
            raise KeyboardInterrupt

    raised = 0
    for step in range(200):
        layer, experts = step % LAYERS, dice.sample(range(EXPERTS), dice.randint(1, 5))
        guesses = [((layer + 1) % LAYERS, dice.randrange(EXPERTS)) for _ in range(4)]
        rig.client.failing = {(layer, dice.randrange(EXPERTS))} if dice.random() < 0.2 else set()
        try:
            rig.visit(layer, experts, guesses, network)
        except (PeerError, KeyboardInterrupt):
            raised += 1
    assert 0 < raised < 100
    rig.client.failing = set()
    rig.client.land_all()
    rig.visit(0, range(slots))
    before = rig.cache.counters().reads
    rig.visit(0, range(slots))
    assert rig.cache.counters().reads == before == len(rig.client.reads)


def test_threads_share_a_cache_over_a_real_server(store, records, device):
    with ExpertServer(store, rails=None) as server, ExpertClient(server.address, "tcp") as client:
        cache = ExpertCache(client, 3, device)

        def work(seed):
            dice, seen = random.Random(seed), []
            for layer in [0, 1] * 25:

                def compute(wave, layer=layer):
                    seen.extend(((layer, e), cache.records[s].clone()) for e, s in wave.items())

                uses = dict.fromkeys(dice.sample(range(4), 2), 1)
                cache.visit(layer, uses, compute, [(1 - layer, dice.randrange(4))])
            return seen

        with ThreadPoolExecutor(3) as pool:
            seen = [each for some in pool.map(work, range(3)) for each in some]
    assert len(seen) == cache.counters().uses == 300
    for key, record in seen:
        assert record.cpu().numpy().tobytes() == records[key]
