"""Expert blocks, written in the ways that libraries write them."""

import torch
import torch.nn.functional as F

from tests.support.cases import r

EXPERTS, CHOSEN, WIDTH, INNER = 6, 2, 128, 96


def grouped(a, b, offsets):
    """torch has no grouped GEMM in float64, so there each group is a masked, ordinary one."""
    if a.dtype is not torch.float64:
        return F.grouped_mm(a, b, offs=offsets)
    places = torch.arange(len(a) if b.dim() == 3 else len(b), device=a.device)
    member = F.one_hot(torch.searchsorted(offsets, places, right=True), len(offsets) + 1)[:, :-1].to(a.dtype)
    return torch.einsum("mg,mk,gkn->mn" if b.dim() == 3 else "kg,mk,kn->gmn", member, a, b)


def route(choices):
    """The expert and the place of each pair of a token and an expert, sorted by expert, and where each expert ends."""
    expert, order = choices.flatten().sort(stable=True)
    return expert, order, (expert[:, None] <= torch.arange(EXPERTS, device=expert.device)).sum(0).int()


def combined(rows, order, shares):
    in_order = torch.empty_like(rows).index_copy(0, order, rows)
    return (in_order.view(-1, CHOSEN, WIDTH) * shares[..., None]).sum(1)


def one_weight(x, choices, shares, gate_up, down):
    _, order, ends = route(choices)
    gate, up = grouped(x[order // CHOSEN], gate_up.mT, ends).chunk(2, -1)
    return combined(grouped(F.silu(gate) * up, down.mT, ends), order, shares)


def two_weights(x, choices, shares, gate, up, down):
    _, order, ends = route(choices)
    rows = x[order // CHOSEN]
    inner = F.silu(grouped(rows, gate, ends)) * grouped(rows, up, ends) * shares.flatten()[order, None]
    return combined(grouped(inner, down, ends), order, torch.ones_like(shares))


def with_biases(x, choices, shares, up, up_bias, down, down_bias):
    expert, order, ends = route(choices)
    inner = (grouped(x[order // CHOSEN], up, ends) + up_bias[expert]).relu()
    return combined(grouped(inner, down, ends) + down_bias[expert], order, shares)


def some_elsewhere(x, choices, shares, gate_up, down):
    """As under expert parallelism, some choices are of experts on other devices, and lie past the last offset."""
    expert, order, ends = route(choices + 2)
    absent = expert[:, None] >= EXPERTS
    rows = x[order // CHOSEN].masked_fill(absent, 0)
    gate, up = grouped(rows, gate_up.mT, ends).masked_fill(absent, 0).chunk(2, -1)
    return combined(grouped(F.silu(gate) * up, down.mT, ends).masked_fill(absent, 0), order, shares)


def by_columns(x, choices, shares, gate, up, down):
    """As in torchtitan, `gather` and `scatter_add` have an index for every column."""
    _, order, ends = route(choices)
    tokens = (order // CHOSEN).reshape(-1, 1).expand(-1, WIDTH)
    rows = x.gather(0, tokens)
    y = grouped(F.silu(grouped(rows, gate, ends)) * grouped(rows, up, ends), down, ends)
    return x.scatter_add(0, tokens, y * shares.flatten()[order, None])


def added_by_index(x, choices, shares, gate_up, down):
    _, order, ends = route(choices)
    gate, up = grouped(x.index_select(0, order // CHOSEN), gate_up.mT, ends).chunk(2, -1)
    y = grouped(F.silu(gate) * up, down.mT, ends) * shares.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, order // CHOSEN, y)


_JOINED = [(2 * INNER, WIDTH), (WIDTH, INNER)]

# The shapes of one expert's parameters.
BLOCKS = {
    one_weight: _JOINED,
    two_weights: [(WIDTH, INNER), (WIDTH, INNER), (INNER, WIDTH)],
    with_biases: [(WIDTH, INNER), (INNER,), (INNER, WIDTH), (WIDTH,)],
    some_elsewhere: _JOINED,
}
# These add each row to its token's, and so have nothing to scatter.
ADDING_BLOCKS = {by_columns: BLOCKS[two_weights], added_by_index: _JOINED}


def arguments(block, tokens, popularity=(1, 1, 0, 4, 1, 1)):
    x = r(tokens, WIDTH)
    choices = torch.tensor(popularity, dtype=torch.float).expand(tokens, -1).multinomial(CHOSEN).to(x.device)
    return x, choices, r(tokens, CHOSEN), *(r(EXPERTS, *shape) / 4 for shape in (BLOCKS | ADDING_BLOCKS)[block])


def with_gradients(block):
    """The block's result, and the gradients of all of its floats."""

    def function(*given):
        given = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
        y = block(*given)
        weights = torch.linspace(-1, 1, y.numel(), device=y.device).bfloat16().view(y.shape).to(y.dtype)
        return [y.detach(), *torch.autograd.grad(y, [x for x in given if x.requires_grad], weights)]

    return function
