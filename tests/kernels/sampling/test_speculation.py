import random
from unittest import mock

import pytest
import torch

from slotwise.kernels.sampling.accept import NO_TOKEN, InputBuffers, accept
from slotwise.kernels.sampling.draft import LONGEST_MATCH, draft


def looked_up(text, drafts):
    def match(end):
        pairs = zip(text[end::-1], text[: -LONGEST_MATCH - 1 : -1], strict=False)
        return [*(a == b for a, b in pairs), False].index(False)

    length, end = max((match(end), end) for end in range(len(text) - 1))
    return length, (text[end + 1 :] * drafts)[:drafts]


def history_of(texts, req_index, width):
    """What lies past a text's end is a token too, as a former request would leave."""
    history = torch.ones(max(req_index) + 1, width, dtype=torch.int32)
    for text, index in zip(texts, req_index, strict=True):
        history[index, : len(text)] = torch.tensor(text)
    return history


def drafted(torch_or_triton, device, guards, texts, drafts):
    req_index = list(range(len(texts)))[::-1]
    columns = (torch.tensor(each).int() for each in (req_index, list(map(len, texts))))
    history = history_of(texts, req_index, max(map(len, texts)))
    inputs = guards.around(torch.full((len(texts), 1 + drafts), 77, device=device))
    matches = draft.using(torch_or_triton)(
        *(guards.around(each.to(device)) for each in (history, *columns)), inputs
    )
    assert inputs[:, 0].eq(77).all()
    return list(zip(matches.tolist(), inputs[:, 1:].tolist(), strict=True))


def test_drafts_follow_the_longest_match_and_then_the_latest(torch_or_triton, device, guards):
    cases = [
        ([1, 2, 3, 4, 5, 9, 2, 6, 1, 2], (2, [3, 4, 5])),
        ([2, 3, 4, 5, 2, 6, 7, 8, 2], (1, [6, 7, 8])),
        ([4, 5, 4], (1, [5, 4, 5])),
        ([3, 4], (0, [4, 4, 4])),
        ([0] * 20, (LONGEST_MATCH, [0, 0, 0])),
    ]
    texts, expected = zip(*cases, strict=True)
    assert drafted(torch_or_triton, device, guards, texts, 3) == list(expected)


@pytest.mark.parametrize("drafts", [1, 5])
def test_drafts_are_those_of_a_plain_search(torch_or_triton, device, guards, drafts):
    rng = random.Random(drafts)
    sizes = (2, 2), (9, 2), (40, 3), (1024, 4), (1025, 30), (1026, 2), (2100, 5)
    texts = [rng.choices(range(vocabulary), k=length) for length, vocabulary in sizes]
    assert drafted(torch_or_triton, device, guards, texts, drafts) == [
        looked_up(t, drafts) for t in texts
    ]


def test_a_program_searches_several_blocks_where_there_are_too_few(torch_or_triton, device, guards):
    rng = random.Random(0)
    texts = [rng.choices(range(9), k=length) for length in (5200, 2049, 3000)]
    with mock.patch("slotwise.kernels.sampling.draft._MAX_PARTS", 2):
        assert drafted(torch_or_triton, device, guards, texts, 3) == [
            looked_up(text, 3) for text in texts
        ]


@pytest.mark.parametrize(("draws", "keeps_history"), [(3, True), (1, True), (1, False)])
def test_a_row_keeps_its_draws_up_to_a_wrong_draft_or_its_end(
    torch_or_triton, device, guards, draws, keeps_history
):
    # Every row has the text [3, 4] and the drafts [5, 6].
    rows = [
        # drawn, stop token, max length, active, kept
        ([5, 6, 7], NO_TOKEN, 9, True, [5, 6, 7]),
        ([5, 8, 7], NO_TOKEN, 9, True, [5, 8]),
        ([8, 6, 7], NO_TOKEN, 9, True, [8]),
        ([5, 6, 7], 5, 9, True, [5]),
        ([5, 6, 7], 6, 9, True, [5, 6]),
        ([5, 6, 7], 4, 4, True, [5, 6]),
        ([5, 6, 7], NO_TOKEN, 3, True, [5]),
        ([5, -2, 7], NO_TOKEN, 9, True, [5, -2]),
        ([5, 6, 7], NO_TOKEN, 9, False, []),
    ]
    drawn, stops, max_lengths, active, kept = zip(*rows, strict=True)
    kept, req_index = [each[:draws] for each in kept], list(range(len(rows)))[::-1]
    history = history_of([[3, 4]] * len(rows), req_index, 5).to(device) if keeps_history else None
    stop_tokens = [[NO_TOKEN] * 15 + [stop] for stop in stops]
    columns = [2] * len(rows), max_lengths, stop_tokens, req_index
    texts = InputBuffers(
        torch.tensor([[4, 5, 6]] * len(rows), device=device),
        *(torch.tensor(column, dtype=torch.int32, device=device) for column in columns),
        history,
    )
    texts = guards.around_all(texts)
    drawn = torch.tensor(drawn, device=device)[:, :draws].contiguous()
    accepted = accept.using(torch_or_triton)(texts, drawn, torch.tensor(active, device=device))

    assert accepted.tokens.tolist() == [(each + [NO_TOKEN] * draws)[:draws] for each in kept]
    assert accepted.counts.tolist() == list(map(len, kept))
    assert accepted.last.tolist() == [[NO_TOKEN, *each][-1] for each in kept]
    longer = [[3, 4, *(max(token, 0) for token in each)] for each in kept]
    assert texts.lengths.tolist() == list(map(len, longer))
    assert texts.inputs.tolist() == [[text[-1], 5, 6] for text in longer]
    if keeps_history:
        assert texts.history.tolist() == history_of(longer, req_index, 5).tolist()
