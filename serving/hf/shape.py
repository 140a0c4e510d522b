"""What a model needs from a cache."""

from dataclasses import dataclass

from slotwise.kvcache import LayerSpec
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.mla import Expansion


@dataclass(frozen=True)
class KvShape:
    """Each tuple has one entry for each call of attention, in the order of a forward pass."""

    layers: tuple[LayerSpec, ...]
    expansions: tuple[Expansion | None, ...]  # None unless the layer is latent
    numbers: tuple[int, ...]  # what the model calls the layer, counting those that do not attend
    # Stock's cache may drop keys that the mask keeps, so that a token's result depends on whether
    # it came in a prompt or was decoded.
    unmasked_window: int | None = None

    @property
    def shortest_reach(self) -> int | None:
        return min((layer.reach for layer in self.layers if layer.reach), default=None)

    def check_length(self, length: int) -> None:
        if self.unmasked_window and length > self.unmasked_window:
            raise UnsupportedFeature(
                "a sliding window that the cache applies and the mask does not",
                f"stay within its {self.unmasked_window:,} tokens",
            )
