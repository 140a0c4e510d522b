"""One layer's MLA, with a latent of 512 and a rotary key of 64, and with planning left out.

Both sides run FA2's kernel. Our work list is written on the device, and the peer's by FlashInfer's
`plan`. DeepSeek-V3 has 128 heads, of which each of eight GPUs gets 16.
"""

import pytest

from bench.compare import OURS
from bench.kernels.batches import PagedBatch
from bench.kernels.setting import DECODE_SHAPES, GPU_PATH, sides
from bench.peers import DTYPE, PAGE_SIZE, scratch
from slotwise.kvcache import LayerSpec

LATENT, ROTARY = 512, 64


class LatentBatch(PagedBatch):
    def __init__(self, shape, device):
        super().__init__(shape | {"kv_heads": 1, "head_dim": LATENT + ROTARY}, device)
        self.spec = LayerSpec(1, LATENT + ROTARY, v_head_dim=LATENT, latent=True)
        self.pages = self.pages[0][:, :, 0]

    @property
    def kv_bytes(self):
        return sum(self.kv_lens) * self.pages[0, 0].nbytes

    def freshly_planned(self):
        from flashinfer import mla

        wrapper = mla.BatchMLAPagedAttentionWrapper(scratch(self.device), backend="fa2")
        wrapper.plan(
            metadata=mla.MLAPlanMetadata.csr(
                self.qo_indptr, *self.metadata.arrays[:2], self.lengths
            ),
            num_heads=self.q.shape[1],
            head_dim_ckv=LATENT,
            head_dim_kpe=ROTARY,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=(LATENT + ROTARY) ** -0.5,
            q_data_type=DTYPE,
            kv_data_type=DTYPE,
        )
        return lambda q, pages: wrapper.run(query=q, kv_cache=pages)

    def _copy_of_pages(self):
        return self.pages.clone()

    def _k_and_v(self):
        return self.pages[:, :, None], self.pages[:, :, None, :LATENT]


@sides(on_gpu=["FA2"])
@pytest.mark.shapes(
    *(shape | {"qo_len": 1, "qo_heads": n} for shape in DECODE_SHAPES[:4] for n in (128, 16)),
    DECODE_SHAPES[1] | {"qo_len": 4, "qo_heads": 16},
)
def test_mla(measure, device, shape, side):
    batch = LatentBatch(shape, device)
    batch.skip_if_a_prefill()
    if side == OURS:
        # With "auto", the rule might select FA3's kernel, and more than the plans would differ.
        attention = batch.paged_attention(decode="device" if GPU_PATH else "auto")
        attention.plan(batch.page_table, batch.lengths, batch.qo_len)
    call = batch.layer_by_layer(attention.run if side == OURS else batch.freshly_planned())
    measure(call, batch.is_attention, nbytes=batch.kv_bytes, target=1.05)
