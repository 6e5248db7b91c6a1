"""Streams of tokens that are projected apart and then joined, with work after the `cat` that may keep tokens apart."""

from tests.fuzz.steps.parts import activated, beside, step


def _stream(d, batch, heads, width):
    x = d.input([*batch, d.size(varying=0.7), d.one_of(32, 256, 256)], peak=2)
    y = d.let(f"F.linear({x}, {d.input([heads * width, x.shape[-1]], plain=True)}).unflatten(-1, (-1, {width}))")
    y = d.let(f"{y} - {y}.amax(-1, keepdim=True)") if d.chance(0.3) else y
    return d.input(y.shape) if d.chance(0.05) else y


def _on_each_token(d, q, tokens):
    half = q.shape[-1] // 2
    table = d.input([size if at == tokens else 1 for at, size in enumerate(q.shape[:-1])] + q.shape[-1:])
    return d.one_of(
        lambda: d.let(f"{q} * {table} + torch.cat((-{q}[..., {half}:], {q}[..., :{half}]), -1)"),
        lambda: d.let(f"{q} + torch.stack({q}.unflatten(-1, (-1, 2)).unbind(-1)[::-1], -1).flatten(-2) * {table}"),
        lambda: d.let(f"{q} * {table} - {q}.amin(-1, keepdim=True)"),
        lambda: d.let(f"{activated(d, q)} + {beside(d, q)}"),
    )()


def _across_tokens(d, q, tokens):
    return d.let(
        d.one_of(
            f"{q} - {q}.amax({tokens}, keepdim=True)",
            f"{q}.narrow({tokens}, 1, 1) * 2",
            f"{q} + {q}.flip({tokens})",
            f"{q}.flatten({tokens}, -1).relu()",
            f"torch.cat(({q}, -{q}), {tokens})",
        )
    )


@step(3)
def joined_streams(d):
    batch, heads, width = d.one_of([], [1], [1], [1], [2]), d.one_of(2, 2, 3), d.one_of(32, 32, 32, 64, 24)
    pieces, tokens = [_stream(d, batch, heads, width) for _ in range(d.one_of(2, 2, 3))], len(batch)
    q = d.let(f"torch.cat(({', '.join(pieces)}), {d.one_of(tokens, -3)})")
    if d.chance(0.3):
        q, tokens = d.let(f"{q}.transpose(-2, -3)"), tokens + 1
    for _ in range(d.one_of(1, 1, 2)):
        q = _on_each_token(d, q, tokens)
    return _across_tokens(d, q, tokens) if d.chance(0.2) else q
