"""What attention is told about a kind of layer, and the checks of that layer's tensors."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from slotwise.kernels.paging.append import FP8
from slotwise.kvcache.checks import (
    FLOAT_DTYPES,
    check_tensor,
    one_of,
    positive_number,
    true_or_false,
    whole_number,
)

LAYOUTS = ("NHD", "HND")
MAX_HEADS = MAX_HEAD_DIM = 1 << 14

Pools = tuple[torch.Tensor, torch.Tensor]  # K and V. An MLA layer's V is a view of its K.
# Callers give that pair, or one tensor that holds K and V on axis 1, as FlashInfer takes them. For
# an MLA layer they give one tensor, with or without the axis of its one head.
Pages = Pools | torch.Tensor


@dataclass(frozen=True)
class LayerSpec:
    """A layer's keys and values, and how far its queries see. Equal layers share a plan.

    A `latent` (MLA) layer stores one vector a token, which is its key. Its value is that vector's
    first `v_head_dim` numbers, and its queries come with the key's projection folded in.

    >>> LayerSpec(1, 512 + 64, v_head_dim=512, latent=True).numbers_per_token
    576
    """

    num_kv_heads: int
    head_dim: int
    window: int | None = None  # keys that a query sees, its own included
    soft_cap: float | None = None
    v_head_dim: int | None = None  # None: as `head_dim`
    sinks: bool = False  # each query head has one more logit, which has no value
    chunk: int | None = None  # a query sees the keys with its own `position // chunk`
    latent: bool = False
    shares_kv_with: int | None = None  # the layer whose K and V it reads; it stores none

    def __post_init__(self) -> None:
        def optional(name: str, *limits: int) -> int | None:
            value = getattr(self, name)
            return None if value is None else whole_number(name, value, *limits)

        vars(self).update(  # as plain Python values, whatever they came as
            num_kv_heads=whole_number("num_kv_heads", self.num_kv_heads, 1, MAX_HEADS),
            head_dim=whole_number("head_dim", self.head_dim, 1, MAX_HEAD_DIM),
            window=optional("window", 1),
            soft_cap=None if self.soft_cap is None else positive_number("soft_cap", self.soft_cap),
            v_head_dim=optional("v_head_dim", 1, MAX_HEAD_DIM),
            sinks=true_or_false("sinks", self.sinks),
            chunk=optional("chunk", 1),
            latent=true_or_false("latent", self.latent),
            shares_kv_with=optional("shares_kv_with", 0),
        )
        if self.window and self.chunk:
            raise ValueError("a layer has a window or a chunk, not both")
        if self.latent:
            if self.num_kv_heads != 1:
                raise ValueError(f"a latent layer has one KV head, not {self.num_kv_heads}")
            if self.v_head_dim is None or self.v_head_dim > self.head_dim:
                raise ValueError(
                    "a latent layer needs v_head_dim, the size of its latent. head_dim is that "
                    "plus the size of its rotary key"
                )
        elif self.v_head_dim == self.head_dim:
            vars(self)["v_head_dim"] = None

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    @property
    def reach(self) -> int | None:
        """The most keys that a query sees; None for all."""
        return self.window or self.chunk

    @property
    def numbers_per_token(self) -> int:
        """The elements that the layer stores for each token."""
        if self.shares_kv_with is not None:
            return 0
        return self.num_kv_heads * (self.head_dim + (0 if self.latent else self.v_dim))

    def for_attention(self) -> Self:
        """Drop what only a cache needs, so that a layer and its source share a plan."""
        return self if self.shares_kv_with is None else replace(self, shares_kv_with=None)


class PlanParams(NamedTuple):
    """The arguments of FlashInfer's `plan()` that no step changes. Equal layers share a plan."""

    spec: LayerSpec
    num_qo_heads: int
    page_size: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    layout: str
    causal: bool = True  # False: a query also sees its row's later keys

    @property
    def group_size(self) -> int:
        return self.num_qo_heads // self.spec.num_kv_heads

    @property
    def page_shapes(self) -> list[tuple[int, int, int]]:
        return page_shapes(self.spec, self.page_size, self.layout)


class RunParams(NamedTuple):
    """The arguments of FlashInfer's `run()`. Layers that differ only in these share a plan."""

    q: torch.Tensor  # [tokens, heads, dim], with any strides
    pools: Pools
    sm_scale: float
    k_scale: float = 1.0  # The pool holds k / k_scale.
    v_scale: float = 1.0
    sinks: torch.Tensor | None = None  # [heads]
    # [tokens, heads], contiguous fp32. It gets the log-sum-exp in base 2, or -inf for an empty row.
    lse: torch.Tensor | None = None

    @classmethod
    def checked(
        cls,
        layer: PlanParams,
        q: torch.Tensor,
        pools: Pools,
        scale: float | None,
        k_scale: float,
        v_scale: float,
        sinks: torch.Tensor | None = None,
    ) -> Self:
        check_pool_scales(layer.kv_dtype, k_scale, v_scale)
        v_scale = k_scale if layer.spec.latent else v_scale  # Its values are stored as keys.
        scale = 1 / math.sqrt(layer.spec.head_dim) if scale is None else scale
        if layer.spec.sinks != (sinks is not None):
            given = "no sinks were" if sinks is None else "sinks were"
            raise ValueError(f"the layer's spec has sinks={layer.spec.sinks}, but {given} given")
        if sinks is not None:
            check_tensor("sinks", sinks, (layer.num_qo_heads,), FLOAT_DTYPES, q.device)
            sinks = sinks.detach()
        scales = positive_number("scale", scale), float(k_scale), float(v_scale)
        return cls(q.detach(), pools, *scales, sinks)


def checked_qo_heads(num_qo_heads: int, spec: LayerSpec) -> int:
    heads = whole_number("num_qo_heads", num_qo_heads, 1, MAX_HEADS)
    if heads % spec.num_kv_heads:
        raise ValueError(
            f"num_qo_heads ({heads}) is no multiple of num_kv_heads ({spec.num_kv_heads})"
        )
    return heads


def check_storage(dtype: torch.dtype, kv_dtype: torch.dtype | None, layout: str) -> None:
    one_of("dtype", dtype, FLOAT_DTYPES)
    one_of("kv_dtype", kv_dtype, (None, dtype, FP8))
    one_of("layout", layout, LAYOUTS)


def check_new_values(
    spec: LayerSpec, v: torch.Tensor | None, tokens: int, dtype: torch.dtype, device: torch.device
) -> None:
    if not spec.latent:
        check_tensor("v", v, (tokens, spec.num_kv_heads, spec.v_dim), (dtype,), device)
    elif v is not None:
        raise ValueError("a latent layer's values are part of its k, so v must be None")


def check_pool_scales(kv_dtype: torch.dtype, k_scale: float, v_scale: float) -> None:
    for name, scale in ("k_scale", k_scale), ("v_scale", v_scale):
        if positive_number(name, scale) != 1 and kv_dtype != FP8:
            raise ValueError(f"{name} applies only with kv_dtype={FP8}")


def page_shapes(spec: LayerSpec, page_size: int, layout: str) -> list[tuple[int, int, int]]:
    """The shapes of a page of K and a page of V. An MLA layer has only the first."""
    outer = (page_size, spec.num_kv_heads) if layout == "NHD" else (spec.num_kv_heads, page_size)
    k_shape, v_shape = (*outer, spec.head_dim), (*outer, spec.v_dim)
    return [k_shape] if spec.latent else [k_shape, v_shape]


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


def layer_pools(pages: Pages, layer: PlanParams, device: torch.device) -> Pools:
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
