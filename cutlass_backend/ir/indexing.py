"""What indices and offsets mean, whatever their values. access.cuh and lean/groups.cuh follow the same rules."""

import itertools

import torch
from torch import Tensor


def _resolved(index: Tensor, count: int) -> Tensor:
    """Each index from the start, or `count` if it is out of range."""
    index = index.long()
    return torch.where((index >= -count) & (index < count), index % max(count, 1), count)


def gather(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """An index that is out of range selects zeros."""
    count, lines = values.shape[dim], values.movedim(dim, 0)
    if not count:
        return lines.new_zeros(len(index), *lines.shape[1:]).movedim(0, dim)
    places = _resolved(index, count)
    is_valid = (places < count).view(-1, *[1] * (values.dim() - 1))
    return torch.where(is_valid, lines[places.clamp(max=count - 1)], lines.new_zeros(())).movedim(0, dim)


def scatter(rows: Tensor, index: Tensor) -> Tensor:
    """A row whose index is out of range is dropped. A row of the result that no index names is undefined."""
    return rows.new_zeros(len(rows) + 1, rows.shape[1]).index_put_([_resolved(index, len(rows))], rows)[:-1]


def group_ends(offsets: Tensor, length: int) -> Tensor:
    return offsets.clamp(0, length).cummax(0).values


def spans(offsets: Tensor, length: int) -> list[slice]:
    """Of each group. It waits for the device."""
    return [slice(*ends) for ends in itertools.pairwise([0, *group_ends(offsets, length).tolist()])]


def group_of_each(offsets: Tensor, length: int) -> Tensor:
    """For each row. Those past the last offset read the last group's inputs."""
    rows = torch.arange(length, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(group_ends(offsets, length), rows, right=True).clamp_(max=len(offsets) - 1)
