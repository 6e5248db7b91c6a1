"""Makes a region, with its Fusion, out of nodes that have been translated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.aten import dropout, rows, size_nodes
from cutlass_backend.inductor.aten.heads import is_moments
from cutlass_backend.inductor.aten.symbolic import shape_of, value_of
from cutlass_backend.inductor.graph import tables
from cutlass_backend.inductor.graph.reduction import FusedReduction
from cutlass_backend.inductor.graph.region import Members, Region, results_of
from cutlass_backend.inductor.translate.translator import Translator
from cutlass_backend.ir import heads, rounding
from cutlass_backend.ir.epilogue import MAX_INPUTS, MAX_OPS, MAX_OUTPUTS
from cutlass_backend.ir.fusion import Fusion, Output
from cutlass_backend.ir.simplify import simplify

_LIMITS = f"the limits are {MAX_OPS} ops, {MAX_INPUTS} inputs and {MAX_OUTPUTS} outputs"


@dataclass(frozen=True)
class _Store:
    output: Output
    value: int
    observer: rounding.Observer
    scatter: rows.RowMove | None = None


def _output(translator: Translator, members: Members, node: Node) -> Output:
    return members[node].output(value_of(node), translator.dtype_of(node), by_head=translator.rules.heads)


def _stores(
    translator: Translator, members: Members, results: Sequence[Node], reductions: Sequence[FusedReduction]
) -> list[_Store]:
    stores = []
    for node in results:
        output = _output(translator, members, node)
        for piece in members[node].pieces:
            value = translator.across.as_stored(translator.values[node, piece], members[node].window)
            stores.append(_Store(replace(output, half=piece), value, output.dtype, rows.scatter_of(node)))
    for reduction in reductions:
        for output in reduction.outputs:
            for piece in reduction.index_map.pieces:
                term = reduction.term(translator.builder, translator.values[reduction.source, piece])
                stores.append(_Store(replace(output, half=piece), term, reduction.observer))
    return stores


def assemble(
    translator: Translator,
    members: Members,
    absorbed: frozenset[Node] = frozenset(),
    reductions: Sequence[FusedReduction] = (),
    shared: frozenset[Node] = frozenset(),
) -> Region:
    """Raises UnsupportedError if no kernel could compute these nodes. `members` includes those in `shared`."""
    group, own = translator.group, {node: index_map for node, index_map in members.items() if node not in shared}
    results = [node for node in results_of(own | {each.node: each.index_map for each in reductions}) if node in own]
    if len(results) > MAX_OUTPUTS:
        raise UnsupportedError(_LIMITS)
    if any(map(is_moments, results)):
        raise UnsupportedError("it has only one of a variance and its mean")
    # The first output decides whether the kernel computes the transposed GEMM, so the main result goes there.
    results.sort(key=lambda node: (not value_of(node).is_floating_point(), -list(members).index(node)))
    results.sort(key=lambda node: _output(translator, members, node).column_major)
    stores = _stores(translator, members, results, reductions)

    part, values = translator.extract([store.value for store in stores], absorbed)
    outputs = tuple(
        replace(store.output, row_index=part.row_index(store.scatter.index)) if store.scatter else store.output
        for store in stores
    )
    observers, dtypes = [store.observer for store in stores], [output.dtype for output in outputs]
    epilogue = simplify(rounding.keep_visible(part.builder.finish(values), observers, dtypes))
    if not 1 <= len(outputs) <= MAX_OUTPUTS or len(part.inputs) > MAX_INPUTS or len(epilogue.ops) > MAX_OPS:
        raise UnsupportedError(_LIMITS)
    if results and outputs[0].column_major and (reductions or group.product.form.shares_a):
        raise UnsupportedError("its first result is not row-major")
    fusion, inputs = Fusion(group.product, (), outputs, epilogue), list(part.inputs)
    if fusion.has_heads:
        if len(heads.nodes_in(epilogue)) > heads.MAX_NODES or (results and outputs[0].column_major):
            raise UnsupportedError(
                f"with heads, one result is row-major, and {heads.MAX_NODES} ops read across columns"
            )
        if fusion.row_width and any(node.op not in heads.ROW_REDUCTIONS for node in heads.nodes_in(epilogue).values()):
            raise UnsupportedError("it reads across both whole rows and heads")
        batch, m, _ = members[group.gemms[0]].extents
        inputs = [tables.repeated(*each, m=m) for each in inputs]
        if batch == 1 and not group.product.groups:
            inputs = [(x, tables.in_runs(x, read)) for x, read in inputs]
    elif any(members[node].had_window for node in results):
        raise UnsupportedError("a result only passed through a window")
    reshaped = [*(results if fusion.has_heads else ()), *(node for each in reductions for node in each.results)]
    sizes = [size for node in reshaped for size in shape_of(value_of(node))] + [each.count for each in reductions]
    size_nodes.require(group.gemms[0].graph, sizes)
    fusion = replace(fusion, inputs=tuple(read for _, read in inputs))
    absorbed |= dropout.nodes_behind(members)
    return Region(group, own, absorbed, tuple(x for x, _ in inputs), tuple(results), fusion, tuple(reductions), shared)
