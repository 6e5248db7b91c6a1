"""Steps that route rows: grouped GEMMs, gathers and scatters, as mixtures of experts use them."""

import torch

from tests.fuzz.steps.parts import activated, activations, require, step, weights


def _index(d, length, count):
    """Into `count` rows. Some are negative, and some repeat."""
    require(count > 1)
    return d.input([length], d.one_of(torch.int64, torch.int64, torch.int32), peak=count - 1)


def _gathered(d, x, length):
    rows = d.let(f"{x}[{_index(d, length, x.shape[0])}]")
    if d.chance(0.3):
        return d.let(f"{rows}.masked_fill({d.input([length, 1], torch.int64)} > 0, {d.one_of(0, 0, 0, 1)})")
    return rows


def _scattered(d, y, order):
    new = d.one_of("empty_like", "zeros_like", "ones_like")
    adds = ", accumulate=True" if new != "empty_like" and d.chance(0.2) else ""
    return d.let(f"torch.{new}({y}).index_put(({order},), {y}{adds})")


@step(2)
def gathered_operand(d):
    x, length = activations(d, 2), d.size(varying=0.5)
    rows = _gathered(d, x, length)
    width = x.shape[1]
    return d.let(
        d.one_of(
            lambda: f"{rows} @ {weights(d, [width, d.size()])}",
            lambda: f"{weights(d, [d.size(), width])} @ {rows}.T",
            lambda: f"{weights(d, [d.size(), length])} @ {rows}",
            lambda: f"{rows}.T @ {weights(d, [length, d.size()])}",
        )()
    )


@step(1)
def routed_epilogue(d):
    x = activations(d, 2)
    (m, k), n, count = x.shape, d.size(), d.one_of(2, 5)
    y = d.let(f"{x} @ {weights(d, [k, n])}")
    if d.chance(0.6):
        y = d.let(f"{y} {d.one_of('+', '*')} {weights(d, [count, n])}[{_index(d, m, count)}]")
    return _scattered(d, y, d.let(f"{d.input([m], torch.int64, peak=4)}.argsort(stable=True)")) if d.chance(0.7) else y


@step(3)
def experts(d):
    """torch leaves the rows past the last offset unwritten, so they are masked, and never differentiated."""
    require(d.dtype is torch.bfloat16)
    count, m, (k, n) = d.one_of(1, 2, 3, 5), d.size(varying=0.9), (d.one_of(8, 16, 24, 72) for _ in "kn")
    has_tail = not d.training and d.chance(0.4)
    choices = d.let(f"{d.input([m], torch.int64, peak=d.one_of(1, 6))}.abs() % {count + has_tail}")
    order = d.let(f"{choices}.argsort(stable=True)")
    chosen = d.let(f"{choices}[{order}]")
    ends = d.let(f"({choices}[:, None] <= torch.arange({count}, device={choices}.device)).sum(0).int()")

    def rows(width):
        return (
            _gathered(d, d.input([d.size(), width], plain=True), m)
            if d.chance(0.5)
            else d.input([m, width], plain=True)
        )

    def times_weights(x, width):
        w = d.one_of(
            lambda: d.input([count, k, width], plain=True), lambda: f"{d.input([count, width, k], plain=True)}.mT"
        )
        # torch leaves the rows past the last offset unwritten, so no other line may see them.
        masking = f".masked_fill({chosen}[:, None] >= {count}, 0)" * has_tail
        return d.let(f"F.grouped_mm({x}, {w()}, offs={ends}){masking}")

    form, x = d.one_of("single", "single", "chunked", "gated", "summed", "ragged K"), rows(k)
    if form == "ragged K":
        return d.let(f"F.grouped_mm({x}.T, {rows(n)}, offs={ends})")
    y = times_weights(x, 2 * n if form == "chunked" else n)
    if d.chance(0.3):
        y = d.let(f"{y} + {d.input([count, y.shape[1]])}[{chosen}.clamp(max={count - 1})]")
    if form == "chunked":
        y = d.let(f"{activated(d, d.let(f'{y}.chunk(2, -1)[0]'))} * {y}.chunk(2, -1)[1]")
    elif form != "single":
        y = d.let(
            f"{activated(d, y)} * {times_weights(x, n)}" if form == "gated" else f"{y} + {times_weights(rows(k), n)}"
        )
    return _scattered(d, y, order) if d.chance(0.4) else y


@step(1)
def summed_by_token(d):
    """The index may name each token equally often, or only seem to."""
    x, k = activations(d, 2), d.one_of(1, 2, 4)
    order = d.let(f"{d.input([x.shape[0].times(k)], torch.int64, peak=4)}.argsort(stable=True)")
    tokens = d.let(d.one_of(f"{order} // {k}", f"{order} // {k}", f"{order} // {2 * k}", f"{order} % {x}.shape[0]"))
    spread = f"{tokens}[:, None].expand(-1, {x}.shape[1])"
    rows = d.let(d.one_of(f"{x}[{tokens}]", f"{x}.gather(0, {spread})"))
    y = d.let(f"{rows} @ {weights(d, [x.shape[1], x.shape[1]])}")
    add = d.one_of(
        f"index_put(({tokens},), {y}, True)", f"index_add(0, {tokens}, {y})", f"scatter_add(0, {spread}, {y})"
    )
    return d.let(f"{d.one_of(x, f'torch.zeros_like({x})')}.{add}")


@step(1)
def combined(d):
    """Rows go back to their tokens' order by an inverse permutation, or by a near miss, and each token's are summed."""
    require(d.dtype is torch.bfloat16)
    tokens, k = d.size(varying=0.5), d.one_of(2, 8, 8, 10)
    choices = d.let(f"{d.input([tokens.times(k)], torch.int64, peak=4)}.abs() % 2")
    order = d.let(f"{choices}.argsort(stable=True)")
    ends = d.let(f"({choices}[:, None] <= torch.arange(2, device={choices}.device)).sum(0).int()")
    x, w = d.input([tokens, 16], plain=True), d.input([2, 16, 64], plain=True)
    y = d.let(f"F.grouped_mm({x}[{order} // {k}], {w}, offs={ends})")
    places = f"torch.arange({order}.shape[0], device={order}.device)" + d.one_of("", "", "", " // 2")
    back = d.let(f"torch.zeros_like({order}).index_put(({order},), {places})")
    return d.let(f"{y}[{back}].view(-1, {k}, 64).sum(1)")
