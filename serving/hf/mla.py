"""Multi-head latent attention (MLA) with absorbed weights, which never expands the cache.

A layer caches a latent `c` and a rotary key `r`. One linear map, `kv_b_proj` in DeepSeek, expands
them to each head's key `[W_UK c, r]` and value `W_UV c`. Since `q · W_UK c = (q W_UK) · c`,
attention can run on `[c, r]` itself, with `W_UK` applied to the query and `W_UV` to the output.
"""

from typing import Any, NamedTuple

import torch

from slotwise.serving.hf.cpu_linear import is_stock_linear
from slotwise.serving.hf.modules import hook_ids


class Expansion(NamedTuple):
    """Finds a layer's `kv_b_proj` by its name, because an adapter may later replace the module."""

    owner: torch.nn.Module
    name: str
    latent_dim: int
    v_dim: int

    @property
    def module(self) -> torch.nn.Module:
        return getattr(self.owner, self.name)

    def matrices(self, heads: int, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `W_UK` and `W_UV`, each `[heads, size, latent_dim]`."""
        module: Any = self.module
        is_plain = is_stock_linear(module) and type(module.weight) is torch.nn.Parameter
        if is_plain and not hook_ids(module):
            weight = module.weight
        else:  # It is adapted, quantised or offloaded.
            weight = module(torch.eye(self.latent_dim, dtype=like.dtype, device=like.device)).T
        weight = weight.unflatten(0, (heads, -1))
        return weight[:, : -self.v_dim], weight[:, -self.v_dim :]


def absorb_into_queries(q: torch.Tensor, w_uk: torch.Tensor) -> torch.Tensor:
    """Maps `[tokens, heads, size + rotary]` to `[tokens, heads, latent_dim + rotary]`."""
    size = w_uk.shape[1]
    return torch.cat([_by_head(q[..., :size], w_uk), q[..., size:]], -1)


def expand_output(out: torch.Tensor, w_uv: torch.Tensor) -> torch.Tensor:
    """Maps `[tokens, heads, latent_dim]` to `[tokens, heads, v_dim]`."""
    return _by_head(out, w_uv.mT).contiguous()


def _by_head(states: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.bmm(states.transpose(0, 1), matrices).transpose(0, 1)
