"""What the device knows of each row's request."""

import heapq
from typing import NamedTuple, Self

import torch

from slotwise.kernels.paging.slot_table import MAX_STOP_TOKENS
from slotwise.kernels.sampling.accept import NO_TOKEN, Texts
from slotwise.kernels.sampling.penalty import Penalties
from slotwise.serving.engine.request import Request
from slotwise.serving.engine.transfer import upload


class Settings(NamedTuple):
    """How to sample, in the order of `sample_tokens`."""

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


class History:
    """Every token of the decoding requests, to draft from and to penalize.

    A request keeps its seat as rows come and go, so that no token is uploaded twice.
    """

    def __init__(self, seats: int, longest: int, device: torch.device) -> None:
        self.tokens = torch.zeros(seats, longest, dtype=torch.int32, device=device)
        self._seated: dict[int, tuple[int, int]] = {}  # by request id: seat, tokens uploaded

    def seat(self, requests: list[Request]) -> list[int]:
        """Uploads what is missing of these requests, and forgets all others."""
        staying = {r.id: self._seated[r.id] for r in requests if r.id in self._seated}
        vacant = sorted(set(range(len(self.tokens))) - {seat for seat, _ in staying.values()})
        self._seated = {}  # in case we are interrupted
        places: list[int] = []
        seated, missing = {}, []
        for request in requests:
            seat, known = staying.get(request.id) or (heapq.heappop(vacant), 0)
            seated[request.id] = seat, request.length
            start = seat * self.tokens.shape[1]
            places += range(start + known, start + request.length)
            missing += (
                request.prompt[known:] + request.output[max(known - len(request.prompt), 0) :]
            )
        device = self.tokens.device
        self.tokens.put_(upload(places, torch.int64, device), upload(missing, torch.int32, device))
        self._seated = seated
        return [seat for seat, _ in seated.values()]


class DecodeRows:
    """The rows of a decode step, in tensors that never move, since graphs read them in place."""

    def __init__(self, max_rows: int, max_seq_len: int, drafts: int, device: torch.device) -> None:
        def filled(value: int, *shape: int) -> torch.Tensor:
            return torch.full((max_rows, *shape), value, dtype=torch.int32, device=device)

        self._history: History | None = None
        self._history_shape = max_rows, max_seq_len + 1
        self.texts = Texts(
            inputs=filled(0, 1 + drafts).long(),
            lengths=filled(2),  # padding too is drafted for, which takes two tokens
            max_lengths=filled(0),
            stop_tokens=filled(NO_TOKEN, MAX_STOP_TOKENS),
            seats=filled(0),
            history=None,
        )
        self.no_matches = filled(0)
        self._penalties: torch.Tensor | None = None
        # Repeated for each draw of a row, which spares every step from doing so.
        columns = Settings.of([], device)
        self._settings = [column.new_zeros(max_rows, 1 + drafts) for column in columns]
        if drafts:
            self._keep_history()

    @property
    def penalizes(self) -> bool:
        return self._penalties is not None

    def start_penalizing(self) -> None:
        """Rows must be loaded again, and graphs captured again."""
        self._keep_history()
        self._penalties = torch.ones_like(self.no_matches, dtype=torch.float32)

    def penalties(self, rows: int) -> Penalties | None:
        texts = self.texts
        if self._penalties is None or texts.history is None:
            return None
        own = texts.seats[:rows], texts.lengths[:rows], texts.inputs[:rows]
        return Penalties(self._penalties[:rows], texts.history, *own)

    def prefill_penalties(self, batch: dict[Request, int]) -> Penalties | None:
        """A row whose prompt goes on in a later step draws to no use, and needs no history."""
        if self._penalties is None or self._history is None:
            return None
        drawing = [request for request, count in batch.items() if count == request.uncached]
        seats = dict(zip(drawing, self._history.seat(drawing), strict=True))
        penalties = [r.repetition_penalty if r in seats else 1 for r in batch]
        device = self._penalties.device
        return Penalties(
            upload(penalties, torch.float32, device),
            self._history.tokens,
            upload([seats.get(r, 0) for r in batch], torch.int32, device),
            upload([r.length if r in seats else 0 for r in batch], torch.int32, device),
            self.texts.inputs[: len(batch)],
        )

    def settings(self, rows: int, draws: int) -> Settings:
        return Settings(*(column[:rows, :draws].flatten() for column in self._settings))

    def load(self, requests: list[Request]) -> None:
        texts, count, device = self.texts, len(requests), self.texts.inputs.device

        def fill(column: torch.Tensor, values: list) -> None:
            column[:count] = upload(values, column.dtype, device)

        padding = [NO_TOKEN] * MAX_STOP_TOKENS
        fill(texts.inputs[:, 0], [r.output[-1] for r in requests])
        fill(texts.lengths, [r.length for r in requests])
        fill(texts.max_lengths, [r.length + r.tokens_to_go for r in requests])
        fill(texts.stop_tokens, [[*r.stop_tokens, *padding][:MAX_STOP_TOKENS] for r in requests])
        if self._history:
            fill(texts.seats, self._history.seat(requests))
        if self._penalties is not None:
            fill(self._penalties, [r.repetition_penalty for r in requests])
        for column, values in zip(self._settings, Settings.of(requests, device), strict=True):
            column[:count] = values[:, None]

    def _keep_history(self) -> None:
        self._history = self._history or History(*self._history_shape, self.no_matches.device)
        self.texts = self.texts._replace(history=self._history.tokens)
