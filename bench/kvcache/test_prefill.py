"""One layer's prefill on the backend that the rule selects for this card, against FA2 with a fresh
plan. Each figure names that backend. Shapes, runs and checks are those of `test_attention.py`, but
the calls are launched one by one, since a graph cannot hold a prefill that the host describes.
"""

import pytest

from bench.compare import OURS
from bench.kvcache import peers
from bench.kvcache.rows import Rows, compare_attention
from bench.rehearsal import sized

FRESH = "FA2 with a fresh plan"


@pytest.mark.parametrize(
    ("batch", "new", "length"),
    sized([(1, 4096, 4096), (8, 512, 512), (1, 128, 16384)], [(1, 128, 140)]),
)
def test_prefill(flashinfer, device, report, batch, new, length):
    rows = Rows([length] * batch, device, tokens_per_row=new, layers=sized(4, 1))
    attention = rows.paged_attention(batch)
    on_host = {"qo_indptr_cpu": rows.qo_indptr.cpu(), "lengths_cpu": rows.lengths.cpu()}
    attention.plan(rows.page_table, rows.lengths, **on_host)
    attends = {OURS: attention.run, FRESH: peers.freshly_planned(flashinfer, rows)}
    measured = compare_attention(rows, attends, in_graph=False)
    work = f"Time to prefill {batch} x {new:,} tokens, to {length:,}, on {attention.backends[0]}"
    report(measured.figure(work, "µs", peer=FRESH, at_most=1.03))
