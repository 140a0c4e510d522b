"""Any run of operations loses no page, shares no writable one, and keeps every token."""

import sys

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.kvcache.machine import REACHES, Modelled

any_live = precondition(lambda self: self.model.tokens)
any_running = precondition(lambda self: self.model.running())


class Operations(RuleBasedStateMachine):
    def __init__(self, device, kernels, reaches):
        super().__init__()
        self.device, self.kernels, self.reaches, self.model = device, kernels, reaches, None

    def pick(self, data):
        return data.draw(st.sampled_from(self.model.running()))

    @initialize(
        page_size=st.integers(1, 4),
        num_pages=st.integers(4, 20),
        length=st.integers(1, 9),
        # With few slots and short steps, a window's group is the first to run out of pages.
        slots_and_step=st.sampled_from([(4, None), (4, 1), (2, 1)]),
    )
    def start(self, page_size, num_pages, length, slots_and_step):
        slots, step_tokens = slots_and_step
        sizes = page_size, num_pages, slots, 20
        self.model = Modelled(self.device, self.kernels, *sizes, self.reaches, step_tokens)
        self.model.acquire()
        self.model.step({0: length})

    @rule(data=st.data())
    def acquire(self, data):
        self.model.acquire(data.draw(st.sampled_from([*self.model.published, None])))

    @any_live
    @rule(data=st.data())
    def release(self, data):
        requests = st.sampled_from(list(self.model.tokens))
        self.model.release(*data.draw(st.lists(requests, min_size=1, max_size=3, unique=True)))

    @any_running
    @rule(data=st.data())
    def step(self, data):
        requests = st.sampled_from(self.model.running())
        self.model.step(data.draw(st.dictionaries(requests, st.integers(1, 6), min_size=1)))

    @any_live
    @rule(data=st.data(), drafts=st.integers(1, 3), stall=st.booleans(), keep=st.booleans())
    def decode(self, data, drafts, stall, keep):
        accepted = data.draw(st.none() | st.integers(0, drafts))
        stopping = data.draw(st.none() | st.sampled_from(list(self.model.tokens)))
        self.model.decode(drafts, stall, accepted, stopping, keep)

    @rule(slack=st.integers(0, 2))
    def tighten(self, slack):
        self.model.tighten(slack)

    @any_running
    @rule(data=st.data())
    def fork(self, data):
        self.model.fork(self.pick(data))

    @any_running
    @rule(data=st.data())
    def truncate(self, data):
        request = self.pick(data)
        self.model.truncate(request, data.draw(st.integers(0, len(self.model.tokens[request]))))

    @precondition(lambda self: self.model.publishable())
    @rule(data=st.data())
    def publish(self, data):
        self.model.publish(data.draw(st.sampled_from(self.model.publishable())))

    @rule(pages=st.integers(1, 8))
    def evict(self, pages):
        self.model.evict(pages)

    @invariant()
    def agrees_with_the_model(self):
        self.model.check()

    def teardown(self):
        if self.model and sys.exception() is None:
            self.model.drain()


@pytest.mark.parametrize("reaches", REACHES, ids=str)
@pytest.mark.parametrize(
    "kernels",
    [pytest.param("triton", marks=[pytest.mark.compiled, pytest.mark.integration]), "torch"],
)
def test_random_operations(device, kernels, reaches):
    chosen = settings(
        max_examples=3 if kernels == "triton" else 40,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Operations(device, kernels, reaches), settings=chosen)
