"""Page tables whose rows share prefixes."""

import torch

from slotwise.kernels.launch import ceil_div


def page_lists(paths, page_size):
    """A row is a path of `(name, tokens)`. Parts of one name are the same pages, but for None."""
    named, lists, used = {}, [], 0
    for path in paths:
        lists.append([])
        for name, tokens in path:
            if name is None or name not in named:
                named[name] = range(used, used := used + ceil_div(tokens, page_size))
            lists[-1] += named[name]
    ids = torch.randperm(used).tolist()
    return [[ids[page] for page in pages] for pages in lists]


def lengths_of(paths):
    return [sum(tokens for _, tokens in path) for path in paths]


def page_table_of(lists, width, unused):
    return torch.tensor([pages + [unused] * (width - len(pages)) for pages in lists]).int()
