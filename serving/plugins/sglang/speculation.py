"""Drafts in SGLang, which has no registry for them: two hooks, set only once we are chosen."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from slotwise.serving.plugins.sglang import NAME, compat, steps
from slotwise.serving.plugins.sglang.attention import Backend


def hook_drafts(runner: Any) -> None:
    """DFlash and DSpark need neither: their drafter verifies a block on an ordinary backend."""
    algorithm = runner.spec_algorithm
    if algorithm.is_ngram():
        compat.PREPARE_NGRAMS.wrap(_as_chains)
    elif algorithm.is_some() and not algorithm.is_dflash_family():
        compat.PASS_AS_FLASHINFER.checked()(DraftExtend)
        compat.CREATE_DRAFT_BACKEND.wrap(_offer)


class DraftStep(Backend):
    """One decode step of a chain of drafts, counted from 1.

    SGLang asks for all their plans before the first runs. Each waits for its step's first layer,
    so that they can take turns with the same buffers.
    """

    def __init__(self, runner: Any, step: int) -> None:
        super().__init__(runner)
        self._step, self._unplanned = step, None

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._unplanned = copy.copy(forward_batch)  # SGLang will rebind its tensors

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._plan_once()
        return super().forward(*args, **kwargs)

    @torch.compiler.disable
    def _plan_once(self) -> None:
        batch, self._unplanned = self._unplanned, None
        if batch is not None:
            self._plan(batch, steps.uniform(batch, self._step))


class DraftSteps:
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, num_steps: int) -> None:
        self.attn_backends = [DraftStep(runner, step) for step in range(1, num_steps)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Each size is reserved as it is captured."""

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)


class DraftExtend(Backend):
    """The draft model's pass over the tokens that were just verified."""


def _offer(
    create: Callable[..., Any],
    factory: Any,
    name: str,
    choices: dict[str, Any],
    error: str,
    stamps_children: bool = False,
) -> Any:
    """Adds us to the closed list of a draft model's backends, as it is consulted."""
    runner, num_steps = factory.draft_model_runner, factory.speculative_num_steps

    def ours() -> tuple[str, Any]:
        return NAME, DraftSteps(runner, num_steps) if stamps_children else DraftExtend(runner)

    return create(factory, name, choices | {NAME: ours}, error, stamps_children)


def _as_chains(prepare: Callable[..., Any], worker: Any, batch: Any) -> tuple[Any, Any]:
    """Even at breadth 1, n-gram drafts branch where two matches disagree, and at their padding.

    So each tree's longest path goes first, and the mask says that the whole row is one chain.
    """
    tokens, mask = prepare(worker, batch)
    width = worker.draft_token_num
    ancestors = mask.reshape(-1, width, width).astype(bool)  # [row, node, node or its ancestor]
    on_path = ancestors[np.arange(len(ancestors)), ancestors.sum(2).argmax(1)]
    order = np.argsort(~on_path, axis=1, kind="stable")
    chains = np.take_along_axis(tokens.reshape(-1, width), order, axis=1)
    return chains.ravel(), np.tile(np.tri(width, dtype=mask.dtype).ravel(), len(chains))
