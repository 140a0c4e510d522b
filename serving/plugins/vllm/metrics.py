"""A worker's expert cache, as Prometheus counters.

vLLM's stat loggers see nothing of a worker. With PROMETHEUS_MULTIPROC_DIR set, each process keeps
its counters in a file there, and vLLM's `/metrics` reads them all, even while a step is stalled.
"""

from typing import Any

import torch
from prometheus_client import Counter

from slotwise.serving.moe.cached_experts import CachedExperts

_COUNTERS = [
    Counter(f"slotwise_expert_cache_{name}", meaning, ["model_name", "rank"])
    for name, meaning in {
        "hits": "Uses of an expert by a token, when it was resident or being prefetched.",
        "misses": "Uses of an expert by a token, when it had yet to be requested.",
        "reads": "Records that were requested, wrong guesses included.",
        "waits": "Times that a layer had nothing to compute until a record came.",
        "wait_seconds": "Time spent in those waits.",
    }.items()
]


class MeteredExperts(CachedExperts):
    """Publishes its counts after each layer. They are on the host, so no device is waited for."""

    def __init__(self, *arguments: Any, model_name: str, rank: int) -> None:
        super().__init__(*arguments)
        self._counters = [counter.labels(model_name, rank) for counter in _COUNTERS]
        self._published = [0.0] * len(_COUNTERS)

    def run(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        output = super().run(*arguments, **keywords)
        uses, reads, misses = self.counters()
        for index, total in enumerate((uses - misses, misses, reads, *self._cache.waits())):
            # Cancelling a prefetch takes back its read, and a Prometheus counter may not fall.
            if total > self._published[index]:
                self._counters[index].inc(total - self._published[index])
                self._published[index] = total
        return output
