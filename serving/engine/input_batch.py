"""What a step reads on the device, and what it sends back. No copy waits until it is needed."""

import heapq
from typing import NamedTuple, Self

import numpy as np
import torch

from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS
from slotwise.kernels.sampling.accept import NO_TOKEN, InputBuffers
from slotwise.kernels.sampling.penalty import Penalties
from slotwise.serving.engine.request import Request


def upload(values: list, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


class SamplingMetadata(NamedTuple):
    """Holds each row's sampling parameters, in the order that `sample_tokens` takes them."""

    temperature: torch.Tensor
    top_p: torch.Tensor
    top_k: torch.Tensor
    seed: torch.Tensor

    @classmethod
    def of(cls, requests: list[Request], device: torch.device) -> Self:
        return cls(
            upload([r.temperature for r in requests], torch.float32, device),
            upload([r.top_p for r in requests], torch.float32, device),
            upload([r.top_k for r in requests], torch.int64, device),
            upload([r.seed for r in requests], torch.int64, device),
        )


class InputBatch:
    """Holds the decoding requests in tensors that never move, since graphs read them in place.

    Drafts and the repetition penalty need all of a request's tokens. Those lie in
    `buffers.history[req_index]`, where they stay as rows come and go, so none is uploaded twice.
    That takes 4 * max_reqs * max_seq_len bytes, so it is allocated only once it is needed.
    """

    def __init__(self, max_reqs: int, max_seq_len: int, drafts: int, device: torch.device) -> None:
        def filled(value: int, *shape: int) -> torch.Tensor:
            return torch.full((max_reqs, *shape), value, dtype=torch.int32, device=device)

        self._device, self._history_shape = device, (max_reqs, max_seq_len + 1)
        self.buffers = InputBuffers(
            inputs=filled(0, 1 + drafts).long(),
            lengths=filled(2),  # Padding rows get drafts too, and a draft takes two tokens.
            max_lengths=filled(0),
            stop_tokens=filled(NO_TOKEN, MAX_STOP_TOKENS),
            req_index=filled(0),
            history=filled(0, max_seq_len + 1) if drafts else None,
        )
        self.req_ids: list[int] = []  # The buffers hold these requests, in this order.
        self.repetition_penalties: torch.Tensor | None = None
        self._in_history: dict[int, tuple[int, int]] = {}  # id -> (req_index, tokens uploaded)
        # The parameters are repeated for each draft here, so that no step has to do that.
        columns = SamplingMetadata.of([], device)
        self._sampling = [column.new_zeros(max_reqs, 1 + drafts) for column in columns]

    def load(self, requests: list[Request]) -> None:
        buffers, num_reqs = self.buffers, len(requests)

        def fill(column: torch.Tensor, values: list) -> None:
            column[:num_reqs] = upload(values, column.dtype, self._device)

        padding = [NO_TOKEN] * MAX_STOP_TOKENS
        fill(buffers.inputs[:, 0], [r.output[-1] for r in requests])
        fill(buffers.lengths, [r.num_tokens for r in requests])
        fill(buffers.max_lengths, [r.num_tokens + r.tokens_to_go for r in requests])
        fill(buffers.stop_tokens, [[*r.stop_tokens, *padding][:MAX_STOP_TOKENS] for r in requests])
        if buffers.history is not None:
            fill(buffers.req_index, self._upload_history(buffers.history, requests))
        if self.repetition_penalties is not None:
            fill(self.repetition_penalties, [r.repetition_penalty for r in requests])
        sampling = SamplingMetadata.of(requests, self._device)
        for column, values in zip(self._sampling, sampling, strict=True):
            column[:num_reqs] = values[:, None]
        self.req_ids = [request.id for request in requests]

    def clear(self) -> None:
        self.req_ids = []

    def enable_penalties(self) -> None:
        """Allocates the penalty's tensors, after which graphs must be captured again."""
        self.clear()
        if self.buffers.history is None:
            history = self.buffers.lengths.new_zeros(self._history_shape)
            self.buffers = self.buffers._replace(history=history)
        self.repetition_penalties = torch.ones_like(self.buffers.lengths, dtype=torch.float32)

    def sampling_metadata(self, num_reqs: int, query_len: int) -> SamplingMetadata:
        return SamplingMetadata(*(each[:num_reqs, :query_len].flatten() for each in self._sampling))

    def token_history(self, num_reqs: int) -> tuple[torch.Tensor, ...]:
        """Returns the rows' tokens in the form that `draft` and `Penalties` take."""
        inputs, lengths, _, _, req_index, history = self.buffers
        assert history is not None
        return history, req_index[:num_reqs], lengths[:num_reqs], inputs[:num_reqs]

    def decode_penalties(self, num_reqs: int) -> Penalties | None:
        if self.repetition_penalties is None:
            return None
        return Penalties(self.repetition_penalties[:num_reqs], *self.token_history(num_reqs))

    def prefill_penalties(self, batch: dict[Request, int]) -> Penalties | None:
        """A row with more prompt to come gets no penalty, since its sample is discarded."""
        history, device = self.buffers.history, self._device
        if self.repetition_penalties is None or history is None:
            return None
        sampled = [r for r, count in batch.items() if count == r.num_uncomputed_tokens]
        index = dict(zip(sampled, self._upload_history(history, sampled), strict=True))
        penalties = [r.repetition_penalty if r in index else 1 for r in batch]
        return Penalties(
            upload(penalties, torch.float32, device),
            history,
            upload([index.get(r, 0) for r in batch], torch.int32, device),
            upload([r.num_tokens if r in index else 0 for r in batch], torch.int32, device),
            self.buffers.inputs[: len(batch)],
        )

    def _upload_history(self, history: torch.Tensor, requests: list[Request]) -> list[int]:
        """Uploads what is missing of these requests, forgets all others, and returns req_index."""
        staying = {r.id: self._in_history[r.id] for r in requests if r.id in self._in_history}
        vacant = sorted(set(range(len(history))) - {index for index, _ in staying.values()})
        self._in_history = {}  # After an interrupt, no row of the history can be trusted.
        offsets: list[int] = []
        in_history, missing = {}, []
        for r in requests:
            index, known = staying.get(r.id) or (heapq.heappop(vacant), 0)
            in_history[r.id], start = (index, r.num_tokens), index * history.shape[1]
            offsets += range(start + known, start + r.num_tokens)
            missing += r.prompt[known:] + r.output[max(known - len(r.prompt), 0) :]
        device = self._device
        history.put_(upload(offsets, torch.int64, device), upload(missing, torch.int32, device))
        self._in_history = in_history
        return [index for index, _ in in_history.values()]


class ModelRunnerOutput(NamedTuple):
    """Each list but the last has an entry for each row, which covers all the steps of a burst."""

    sampled_token_ids: list[list[int]]
    logprobs: list[list[float]]
    num_accepted_drafts: list[int]
    match_lengths: list[int]  # The row's next drafts follow an n-gram match of this length.
    saturated_layers: list[int]  # These layers have clamped a K or V to fit FP8.


def pack_step(tokens: torch.Tensor, logprobs: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """Packs a step's results into `[num_reqs, 2 * query_len + 1]` int32, for one copy."""
    return torch.cat([tokens.int(), logprobs.view(torch.int32), matches[:, None]], 1)


class AsyncOutput:
    """Queues one copy to the host for a whole burst of packed steps and the cache's FP8 flags."""

    def __init__(self, steps: torch.Tensor, saturated: torch.Tensor) -> None:
        self._shape = steps.shape
        self._on_host = torch.cat([steps.flatten(), saturated]).to("cpu", non_blocking=True)
        stream = torch.cuda.current_stream(steps.device) if steps.is_cuda else None
        self._copied = stream.record_event() if stream else None

    def get_output(self) -> ModelRunnerOutput:
        self._wait()
        values, saturated = np.split(self._on_host.numpy(), [self._shape.numel()])
        rows = values.reshape(self._shape).swapaxes(0, 1)  # [num_reqs, steps, 2 * query_len + 1]
        query_len = rows.shape[2] // 2
        tokens, logprobs = rows[..., :query_len], rows[..., query_len:-1].view(np.float32)
        is_kept = tokens != NO_TOKEN
        return ModelRunnerOutput(
            sampled_token_ids=[tokens[i, kept].tolist() for i, kept in enumerate(is_kept)],
            logprobs=[logprobs[i, kept].tolist() for i, kept in enumerate(is_kept)],
            num_accepted_drafts=is_kept[..., 1:].sum((1, 2)).tolist(),
            match_lengths=rows[:, -1, -1].tolist(),
            saturated_layers=saturated.nonzero()[0].tolist(),
        )

    def _wait(self) -> None:
        """Waits for the copy, and not for the work that was queued after it."""
        if self._copied:
            self._copied.synchronize()
