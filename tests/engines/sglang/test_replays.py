"""What SGLang alone asks of a backend, on its own pools and batches and FlashInfer's kernels."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ptx_emulator import Graph, counted
from slotwise.kvcache import PagedAttention
from tests.engines.replayed_step import (
    MAX_LEN,
    PLAIN,
    ROWS,
    TOLERANCE,
    EagerStep,
    ReplayedStep,
    worst_error,
)
from tests.engines.test_replayed_step import assert_reads_a_shared_prefix_once
from tests.engines.traffic import DEVICE, Traffic

pytestmark = [pytest.mark.emulator, pytest.mark.usefixtures("flashinfer")]

WINDOWED = {"spec": replace(PLAIN, window=40), "pool_for_windows": True}
LENGTHS = [600, 17, 257]


@pytest.fixture
def traffic(engine):
    torch.manual_seed(0)
    with Traffic() as traffic:
        yield traffic


@pytest.fixture
def ours(engine):
    return import_module("slotwise.serving.plugins.sglang.attention")


class Allocations(TorchDispatchMode):
    """The bytes of what torch's operators make."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(returned.alias_info for returned in op._schema.returns):
            self.bytes += sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize(
    ("kind", "tokens_per_row", "counts"),
    [("uniform", 1, [1, 1, 1]), ("ragged", 4, [2, 4, 1]), ("mixed", 1, [70, 1, 1])],
)
def test_a_pool_for_windows_in_a_graph(engine, traffic, kind, tokens_per_row, counts):
    layer = engine.Layer(engine.OURS, tokens_per_row, kind, **WINDOWED)
    seen, error = ReplayedStep(layer, tokens_per_row, traffic).run(LENGTHS, counts)
    assert error < TOLERANCE
    assert not any(seen.values())


def test_a_plan_for_windows_follows_the_lengths_and_not_the_context(engine, traffic):
    def work(context):
        layer = engine.Layer(engine.OURS, 1, context=context, **WINDOWED)
        ReplayedStep(layer, 1, traffic).run(LENGTHS)
        with Allocations() as made, counted() as launches:
            layer.backend.init_forward_metadata_in_graph(layer.batch)
        return made.bytes, launches[0].stores.sectors

    narrow, wide = work(MAX_LEN), work(64 * MAX_LEN)
    assert narrow == wide
    assert narrow[0] == ROWS * 8  # the new tokens' slots in that pool


@pytest.mark.parametrize("tokens_per_row", [1, 4], ids=["decode", "verify"])
def test_cascade_attention_on_pages_of_one_token(engine, monkeypatch, tokens_per_row):
    assert_reads_a_shared_prefix_once(engine, monkeypatch, tokens_per_row, page_size=1)


def pad_for_dp_attention(layer, tokens):
    """By SGLang's own code, as when another rank has so many tokens."""
    batch = layer.batch
    batch.global_num_tokens_cpu = batch.global_num_tokens_for_logprob_cpu = [tokens]
    batch.global_num_tokens_gpu = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    batch.prepare_mlp_sync_batch(layer.runner)
    assert len(batch.out_cache_loc) == tokens


@pytest.mark.parametrize("pool", [{}, WINDOWED], ids=["one pool", "a pool for windows"])
@pytest.mark.parametrize(
    ("kind", "tokens_per_row", "counts"),
    [
        ("uniform", 1, [1, 1, 1, 1]),
        ("uniform", 4, [4, 4, 4, 4]),
        ("draft extend", 4, [4, 4, 4, 4]),
        ("ragged", 4, [2, 4, 1, 4]),
        ("eager", 1, [70, 5, 1, 1]),
    ],
)
def test_a_batch_that_is_padded_after_its_plan(engine, traffic, kind, tokens_per_row, counts, pool):
    layer = engine.Layer(engine.OURS, tokens_per_row, kind, **pool)
    step, tokens = EagerStep(layer, traffic), layer.num_tokens + 8
    wanted = step._load([*LENGTHS, 33], counts)
    qkv = torch.full((tokens, step._qkv.shape[1]), 7, dtype=torch.bfloat16, device=DEVICE)
    qkv[: len(wanted)] = step._qkv[: len(wanted)]
    before = layer.pages[0].clone()

    layer.backend.init_forward_metadata(layer.batch)
    pad_for_dp_attention(layer, tokens)
    out = layer.attend(*qkv.split(step._widths, dim=1)).cpu()

    assert len(out) == tokens
    assert worst_error(out[: len(wanted)], wanted) < TOLERANCE
    assert not out[len(wanted) :].any()
    stored = (layer.pages[0] != before)[1:].flatten(2).any(2)  # page 0 is for padding
    assert stored.sum() == len(wanted)


def test_draft_steps_take_turns_in_one_graph(engine, traffic, ours):
    """SGLang asks for every step's plan first. Step i's rows are i tokens longer."""
    layer = engine.Layer(engine.OURS, 1)
    step, drafts = EagerStep(layer, traffic), ours.SlotwiseMultiStepDraftBackend(layer.runner, 4)
    slots, outs = torch.zeros(3, ROWS, dtype=torch.int64, device=DEVICE), []
    qkv = torch.zeros(ROWS, 3, step._qkv.shape[1], dtype=torch.bfloat16, device=DEVICE)

    def draft():
        drafts.init_forward_metadata_in_graph(layer.batch)
        outs.clear()
        for i, layer.backend in enumerate(drafts.attn_backends):
            layer.batch.out_cache_loc = slots[i]
            outs.append(layer.attend(*qkv[:, i].split(step._widths, dim=1)))

    def load(table, lengths, counts, places):
        load_one_step(table, lengths - 3, counts, places[::3])
        slots.copy_(places.view(ROWS, 3).T)

    load_one_step, layer.load = layer.load, load
    step._qkv = qkv.flatten(0, 1)
    step._load([5] * ROWS, [3] * ROWS)
    drafts.init_forward_metadata_out_graph(layer.batch, in_capture=True)
    draft()
    with (graph := Graph()).recording():
        draft()
    wanted = step._load([*LENGTHS, 34], [3] * ROWS)
    graph.replay()
    assert worst_error(torch.stack(outs, 1).flatten(0, 1).cpu(), wanted) < TOLERANCE


def test_more_backends_of_a_draft_model_take_no_more_buffers(engine, traffic, ours):
    with Allocations() as first:
        layer = engine.Layer(engine.OURS, 1, context=1 << 17)
    with Allocations() as others:
        backends = (
            ours.SlotwiseMultiStepDraftBackend(layer.runner, 5),
            ours.SlotwiseDraftExtendBackend(layer.runner),
        )
    with Allocations() as one:
        rows, width = layer.runner.req_to_token_pool.req_to_token.shape
        PagedAttention(PLAIN, 8, layer.runner.page_size, rows, width, device=DEVICE)
    assert first.bytes > one.bytes > 250_000
    assert others.bytes == (len(backends[0].attn_backends) + 1) * (rows + 1) * 4  # a qo_indptr each


@pytest.mark.parametrize("gains", [False, True])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_a_mixed_batch_never_waits_and_uploads_only_for_a_gain(
    engine, traffic, monkeypatch, gains, has_lengths
):
    """FA3 gains from the host's lengths. With drafts in flight, SGLang's host may have none."""
    monkeypatch.setattr(PagedAttention, "gains_from_lengths_cpu", gains)
    layer = engine.Layer(engine.OURS, 1, "eager")
    plan, plans = PagedAttention.plan, []

    def noted(*args, **options):
        plans.append(options)
        plan(*args, **options)

    def load(*args):
        load_with_lengths(*args)
        layer.batch.seq_lens_cpu = layer.batch.seq_lens_cpu if has_lengths else None

    monkeypatch.setattr(PagedAttention, "plan", noted)
    load_with_lengths, layer.load = layer.load, load
    run = partial(EagerStep(layer, traffic).run, LENGTHS, [70, 1, 1])
    run()  # This also sets the backend up.
    seen, error = run()
    assert error < TOLERANCE
    assert ("lengths_cpu" in plans[-1]) == (gains and has_lengths)
    assert seen["waits"] == 0
    assert seen["uploads"] == 0 or "lengths_cpu" in plans[-1]
