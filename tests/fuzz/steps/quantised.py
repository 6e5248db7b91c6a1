"""Steps with weights of 8 or 4 bits. Block-scaled FP8 is not among them, because eager has it only on a GPU."""

import torch

from tests.fuzz.steps.parts import activated, activations, require, step


@step(2)
def scaled_weights(d):
    """Some of the scales vary along K, and then cannot move to the epilogue. An infinite one is a known difference."""
    require(d.dtype.itemsize == 2 and not d.special)
    x, n = activations(d), d.size()
    k, wide = x.shape[-1], d.one_of(torch.float32, torch.float32, d.dtype)
    narrow, is_by_column = d.one_of(torch.int8, torch.float8_e4m3fn), d.chance(0.3)
    w = d.input([k, n] if is_by_column else [n, k], narrow)
    scale = d.input(d.one_of([w.shape[0], 1], [w.shape[0], 1], w.shape[1:], [], [1, 1]), wide, peak=2)
    scaled = d.let(f"({d.one_of(f'{w}.to({wide}) * {scale}', f'{scale} * {w}.to({wide})')}).to({d.dtype})")
    return d.let(f"{x} @ {scaled}" if is_by_column else f"F.linear({x}, {scaled})")


@step(1)
def packed_weights(d):
    require(d.dtype is torch.bfloat16 and not d.training and not d.special)
    m, n, k = d.size(varying=0.9), d.one_of(8, 24, 72), d.one_of(128, 256)
    x = d.input([m, k], plain=True)
    if d.chance(0.3):
        return d.let(
            f"torch._weight_int8pack_mm({x}, {d.input([n, k], torch.int8, plain=True)}, {d.input([n], plain=True)})"
        )
    group = d.one_of(32, 64, 128)
    words = d.input([n // 8, k // 128, 32, 4], torch.int32, plain=True)
    return d.let(
        f"torch._weight_int4pack_mm({x}, {words} * 0x12345679, {group}, {d.input([k // group, n, 2], plain=True)} / 16)"
    )


@step(2)
def unpacked_weights(d):
    """One in five subtracts from the unsigned nibbles, which wraps. There may be two weights, as in a gate."""
    require(d.dtype is torch.bfloat16 and not d.special)
    m, n, k, group = d.size(varying=0.9), d.one_of(5, 16, 48), d.one_of(128, 256), d.one_of(16, 32, 64, 128)
    x, pair = d.input([m, k], plain=True), d.one_of("{0} & 15, {0} >> 4", "({0} >> 4) & 15, {0} & 15")
    formula = d.one_of(
        "{q} * {s}", "({q} - {z}) * {s}", "({q}.to({t}) - 8) * {s} + {z}", "{s} * ({q}.char() - 8)", "({q} - 8) * {s}"
    )
    weights = [d.let(f"({d.input([n, k // 2], torch.int8, plain=True)} * 91).byte()") for _ in range(d.one_of(1, 1, 2))]
    d.do("torch._dynamo.graph_break()")  # the bytes are then in memory
    products = []
    for data in weights:
        q = d.let(f"torch.stack(({pair.format(data)}), -1).view({n}, -1, {group})")
        scale, zero = (d.input(d.one_of([n, k // group, 1], [n, k // group, 1], [n, 1, 1])) for _ in range(2))
        products.append(d.let(f"F.linear({x}, ({formula.format(q=q, s=scale, z=zero, t=d.dtype)}).flatten(1))"))
    return _perhaps_gated(d, products)


@step(2)
def narrow_forms(d):
    """Gates and siblings of 8-bit weights, whose scales come before or after the GEMM."""
    require(d.dtype.itemsize == 2 and not d.special)
    x, narrow = d.input([d.size(varying=0.9), d.one_of(32, 48)], plain=True), d.one_of(torch.int8, torch.float8_e4m3fn)
    n, products = d.one_of(16, 48, 21), []
    formulas = [
        "F.linear({x}, {w}.to({t}))",
        "F.linear({x}, {w}.to({t})) * {s}",
        "{x} @ ({w}.to({t}) * {s}[:, None]).T",
    ]
    formula = d.rng.choice(formulas)
    for _ in range(d.one_of(1, 2, 2, 3)):
        own = d.rng.choice(formulas) if d.chance(0.1) else formula
        products.append(d.let(own.format(x=x, w=d.input([n, x.shape[1]], narrow), s=d.input([n], peak=2), t=d.dtype)))
    return _perhaps_gated(d, products)


@step(2)
def scaled_by_amax(d):
    """A matrix becomes an FP8 operand by row, by column and transposed, or both. Its scales are 1 or 2."""
    require(not d.training and not d.special)
    m, n = d.one_of(32, 64), d.one_of(16, 32)
    x, other = d.input([m, n], plain=True), d.input([m, n], peak=2)
    matrix = d.let(d.one_of(f"{x}", f"{x} * {other}", f"({x} @ {d.input([n, n], peak=2)}).relu() - {other}"))
    one = d.let(f"torch.ones((), device={x}.device)")
    for dim in d.one_of([0], [1], [0, 1], [1, 0]):
        scales = d.let(f"({matrix}.abs().amax({dim}, keepdim=True) > 3).float() + 1")
        narrow = d.let(f"({matrix}.float() * {scales}).clamp(-16, 16).to(torch.float8_e4m3fn)")
        a = narrow if dim else d.let(f"{narrow}.T.contiguous()")
        b = d.input([16, a.shape[1]], a.dtype, plain=True)
        last = d.let(f"torch._scaled_mm({a}, {b}.T, {one}, {one}, out_dtype={d.dtype})")
    return last


def _perhaps_gated(d, products):
    if d.chance(0.4):
        return products[-1]
    gate, up = products[:2] if products[1:] else (d.let(f"{products[0]}.chunk(2, -1)[{half}]") for half in range(2))
    return d.let(f"{activated(d, gate)} * {up}")
