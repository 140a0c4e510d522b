import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from slotwise.kernels import ops
from slotwise.kvcache import FlashInferKvMetadata, append_kv


@pytest.fixture
def table(device):
    pages, lengths = [[3, 1], [0, 2]], [5, 2]
    return [torch.tensor(x, dtype=torch.int32, device=device) for x in (pages, lengths)]


def test_operators_pass_opcheck(table, device, kernels):
    csr, qo_indptr = ops.build_csr(*table, 4, kernels), table[1].new_tensor([0, 2, 3])
    slot_mapping = ops.locate(qo_indptr, *csr, 4, 3, kernels)
    new = [torch.randn(3, 2, 8, device=device) for _ in "kv"]
    pools = [torch.zeros(4, 4, 2, 8, device=device) for _ in "kv"]
    for operator, arguments in [
        (torch.ops.slotwise.build_csr, (*table, 4, kernels)),
        (torch.ops.slotwise.locate, (qo_indptr, *csr, 4, 3, kernels)),
        (torch.ops.slotwise.append, (*new, slot_mapping, *pools, 1.0, 1.0, kernels)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_metadata_and_append_compile_as_one_graph(table, device, layout):
    def store(k, v, pool, page_table, lengths):
        metadata = FlashInferKvMetadata.from_page_table(page_table, lengths, 4)
        append_kv(k, v, pool, metadata, layout=layout)
        return metadata.paged_kv_indptr

    k, v = torch.randn(2, 2, 4, 8, device=device)
    eager, compiled = (torch.zeros(4, 2, 4, 4, 8, device=device) for _ in range(2))
    store(k, v, eager, *table)
    indptr = torch.compile(store, fullgraph=True, backend="aot_eager")(k, v, compiled, *table)
    assert indptr.tolist() == [0, 2, 3]
    assert eager.count_nonzero() == 2 * k.numel()
    assert torch.equal(compiled, eager)


def test_a_trace_holds_the_operator_and_an_eager_call_skips_it():
    def build(page_table, lengths):
        return ops.build_csr(page_table, lengths, 4, "torch")

    table = torch.tensor([[3, 1], [0, 2]]), torch.tensor([5, 2])
    assert "slotwise.build_csr" in make_fx(build)(*table).code
    with torch.autograd.profiler.profile() as profile:
        assert build(*table)[0].tolist() == [0, 2, 3]
    assert "slotwise::build_csr" not in {event.name for event in profile.function_events}
