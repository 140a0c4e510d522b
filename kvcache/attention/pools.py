"""A layer's K and V pools, as callers hand them over and as kernels take them."""

import torch

from slotwise.kvcache.attention.spec import Layer
from slotwise.kvcache.checks import check_tensor

Pools = tuple[torch.Tensor, torch.Tensor]  # a latent layer's V is a view of its K
# The pair, or one tensor that holds K and V on axis 1, as FlashInfer takes them. A latent layer's
# is one tensor, with or without the axis of its one head.
Pages = Pools | torch.Tensor


def checked_pools(
    pages: Pages,
    page_shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    v_head_dim: int | None = None,
) -> Pools:
    if isinstance(pages, torch.Tensor):
        check_tensor("pages", pages, (None, 2, None, None, None), (pages.dtype,), None)
        pages = pages[:, 0], pages[:, 1]
    k_pages, v_pages = pages
    check_tensor("the K pool", k_pages, (None, *page_shape), dtypes, device)
    v_shape = *k_pages.shape[:3], v_head_dim or k_pages.shape[3]
    check_tensor("the V pool", v_pages, v_shape, (k_pages.dtype,), device)
    is_alike = v_head_dim is not None or k_pages.stride() == v_pages.stride()
    if not is_alike or k_pages.stride(3) != 1 or v_pages.stride(3) != 1:
        raise ValueError("the K and V pools need equal strides, and 1 for the last")
    return k_pages, v_pages


def layer_pools(pages: Pages, layer: Layer, device: torch.device) -> Pools:
    """The pools that a caller gave for `layer`, checked."""
    spec, dtypes, page_shape = layer.spec, (layer.kv_dtype,), layer.page_shapes[0]
    if not spec.latent:
        return checked_pools(pages, page_shape, dtypes, device, spec.v_head_dim)
    if not isinstance(pages, torch.Tensor):
        raise TypeError("a latent layer's pool is one tensor, [pages, page size, head_dim]")
    if pages.ndim == 3:
        pages = pages.unsqueeze(layer.layout.index("H") + 1)
    check_tensor("the pool", pages, (None, *page_shape), dtypes, device)
    if pages.stride(3) != 1:
        raise ValueError("the pool's last stride must be 1")
    return pages, pages[..., : spec.v_dim]


def token_major(pools: Pools, layout: str) -> Pools:
    """Views indexed `[page, offset, head, dim]`, whatever the layout."""
    k_pages, v_pages = pools
    return pools if layout == "NHD" else (k_pages.transpose(1, 2), v_pages.transpose(1, 2))
