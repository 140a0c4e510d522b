"""Latent attention that never expands what it has cached.

A layer caches a latent `c` and a rotary key `r`. One linear map gives each head its key
`[W_k c, r]` and its value `W_v c`. Since `q · W_k c = (q W_k) · c`, attention can run on `[c, r]`
itself, with `W_k` folded into the query and `W_v` applied to the output.
"""

from typing import Any, NamedTuple

import torch

from slotwise.serving.hf.cpu_linear import is_stock_linear
from slotwise.serving.hf.hooks import hook_ids


class Expansion(NamedTuple):
    """Names the module that holds a layer's map, since an adapter may come to replace it."""

    owner: torch.nn.Module
    name: str
    latent_dim: int
    v_dim: int

    @property
    def module(self) -> torch.nn.Module:
        return getattr(self.owner, self.name)

    def matrices(self, heads: int, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """`W_k` and `W_v`, each `[heads, size, latent_dim]`."""
        module: Any = self.module
        if _is_only_its_weight(module):
            weight = module.weight
        else:  # adapted, quantised or offloaded
            weight = module(torch.eye(self.latent_dim, dtype=like.dtype, device=like.device)).T
        weight = weight.unflatten(0, (heads, -1))
        return weight[:, : -self.v_dim], weight[:, -self.v_dim :]


def fold_queries(q: torch.Tensor, to_key: torch.Tensor) -> torch.Tensor:
    """`[tokens, heads, size + rotary]` to `[tokens, heads, latent_dim + rotary]`."""
    size = to_key.shape[1]
    return torch.cat([_by_head(q[..., :size], to_key), q[..., size:]], -1)


def expand_output(out: torch.Tensor, to_value: torch.Tensor) -> torch.Tensor:
    """`[tokens, heads, latent_dim]` to `[tokens, heads, v_dim]`."""
    return _by_head(out, to_value.mT).contiguous()


def _by_head(states: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.bmm(states.transpose(0, 1), matrices).transpose(0, 1)


def _is_only_its_weight(module: torch.nn.Module) -> bool:
    return (
        is_stock_linear(module)
        and type(module.weight) is torch.nn.Parameter
        and not hook_ids(module)
    )
