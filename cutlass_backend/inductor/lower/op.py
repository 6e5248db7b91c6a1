"""The op that stands for a fused GEMM in a graph, and its lowering to a direct call in Inductor's generated code."""

import functools
import typing
import weakref
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from cutlass_backend import serial
from cutlass_backend.inductor.aten.symbolic import bytes_of, expression, strides_of, value_of
from cutlass_backend.inductor.aten.views import base, is_view
from cutlass_backend.inductor.compat import OpOverload, V, ir, is_contiguous_or_false, lowering, tree_leaves
from cutlass_backend.inductor.native import admission
from cutlass_backend.inductor.native.source import Function
from cutlass_backend.inductor.prepare.streams import move_of
from cutlass_backend.ir.fusion import Fusion, Half, Layout, Output
from cutlass_backend.runtime import dispatch
from cutlass_backend.runtime.program import decode

# `tensors` are the operands and the inputs that are tensors. `numbers` are the inputs at the positions `number_slots`.
_library = torch.library.Library("cutlass_backend", "DEF")
_ARGUMENTS = "(Tensor[] tensors, Scalar[] numbers, int[] number_slots, str program)"
# cpp_wrapper cannot unpack a list of one tensor, so one output has an op of its own.
_library.define(f"gemm{_ARGUMENTS} -> Tensor")
_library.define(f"gemm_multi{_ARGUMENTS} -> Tensor[]")
# It writes all outputs into `outs`, which it returns. `frames` has the sizes and the strides of each that is a cache.
# Any other has the memory of the only output, in any shape.
_library.define(f"gemm_into{_ARGUMENTS.removesuffix(')')}, Tensor(a!)[] outs, int[] frames) -> Tensor(a!)[]")

_shared = functools.cache(dispatch.load)

# The blocks of our C++ that each wrapper has been given.
_written = weakref.WeakKeyDictionary[Any, set[str]]()


def allocated_outputs(fusion: Fusion) -> list[Output]:
    """An output for each tensor that the op returns. A left half stands for the whole."""
    return [output for output in fusion.outputs if output.half is not Half.RIGHT]


def op_for(fusion: Fusion) -> OpOverload:
    ops = torch.ops.cutlass_backend
    functional = ops.gemm if len(allocated_outputs(fusion)) == 1 else ops.gemm_multi
    op: OpOverload = (ops.gemm_into if fusion.outputs[0].in_place or fusion.outputs[0].cached else functional).default
    return op


def _merge(tensors: Sequence[Any], numbers: Sequence[Any], number_slots: Sequence[int]) -> list[Any]:
    arguments = list(tensors)
    for slot, number in zip(number_slots, numbers, strict=True):
        arguments.insert(slot, number)
    return arguments


def _result(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs


def _fake(tensors: list[Tensor], numbers: list[Any], number_slots: list[int], program: str) -> Any:
    return _result(dispatch.allocate_outputs(decode(program).fusion, tensors))


def _run(tensors: list[Tensor], numbers: list[Any], number_slots: list[int], program: str) -> Any:
    gemm = _shared(program)
    outputs = dispatch.allocate_outputs(gemm.program.fusion, tensors)
    gemm(*_merge(tensors, numbers, number_slots), *dispatch.as_outputs(gemm.program.fusion, outputs))
    return _result(outputs)


def _frames(fusion: Fusion, shapes: Sequence[Sequence[Any]], frames: Sequence[int]) -> list[Layout]:
    """How a kernel sees the tensors that it overwrites."""
    fours = [tuple(frames[start : start + 4]) for start in range(0, len(frames), 4)]
    return [*map(Layout, fours[0::2], fours[1::2])] or fusion.output_layouts(shapes)


def _run_into(
    tensors: list[Tensor],
    numbers: list[Any],
    number_slots: list[int],
    program: str,
    outs: list[Tensor],
    frames: list[int],
) -> list[Tensor]:
    gemm = _shared(program)
    pairs = zip(outs, _frames(gemm.program.fusion, [tensor.shape for tensor in tensors], frames), strict=True)
    gemm(*_merge(tensors, numbers, number_slots), *(out.as_strided(x.shape, x.strides) for out, x in pairs))
    return outs


class _FurtherOutput(ir.InputsKernel):
    """A launch's output after the first. It runs nothing: its base class only makes Inductor take it as stored.

    An empty buffer that the launch mutates would also do, but Inductor overlooks reads of one when it tiles a kernel.
    """

    def __init__(self, layout: Any, launch: "_Launch") -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self._launch, self.operation_name = launch, launch.get_operation_name()
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Any:
        return self._launch

    def should_allocate(self) -> bool:
        return True


class _Launch(ir.ExternKernelOut):
    """One line of the wrapper. Inductor allocates an output for each layout, and `overwritten` is any other output."""

    def __init__(
        self,
        layouts: list[Any],
        tensors: list[Any],
        overwritten: list[Any],
        numbers: list[Any],
        slots: list[int],
        program: str,
        native: Function | None,
    ) -> None:
        nothing = ir.NoneLayout(device=(layouts or overwritten)[0].get_device())
        first, *others = layouts or [nothing]
        super().__init__(first, [*tensors, *overwritten], constant_args=numbers, python_kernel_name="cutlass_backend")
        self._slots, self._program, self._tensor_count = slots, program, len(tensors)
        self._native = native
        self._further = [_FurtherOutput(layout, self) for layout in others]
        self.mutation_outputs = [ir.MutationOutput(nothing, out, self) for out in overwritten]

    @property
    def allocated(self) -> list[Any]:
        return [self, *self._further] * self.should_allocate()

    def get_outputs(self) -> list[Any]:
        return [*super().get_outputs(), *self._further]

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def codegen(self, wrapper: Any) -> None:
        # Inductor allocates no buffer that nothing reads, but a kernel writes all of its outputs.
        for unread in (x for x in self.allocated if x.get_name() in V.graph.removed_buffers):
            V.graph.removed_buffers.remove(unread.get_name())
            wrapper.codegen_allocation(unread)
        references = [x.codegen_reference() for x in self.inputs]  # type: ignore[union-attr]
        numbers = [wrapper.val_to_arg_str(number) for number in self.constant_args]
        inputs = _merge(references[: self._tensor_count], numbers, self._slots)
        buffers = [x.codegen_reference() for x in self.allocated] + references[self._tensor_count :]
        self.codegen_comment(wrapper)
        # To tune its own kernels, Inductor may write and run a Python wrapper before the C++ one.
        call = self._call_in_cpp if V.graph.cpp_wrapper else self._call_in_python
        wrapper.writeline(call(wrapper, inputs, buffers))

    def _call_in_cpp(self, wrapper: Any, inputs: list[str], buffers: list[str]) -> str:
        assert self._native
        written = _written.setdefault(wrapper, set())
        for block in self._native.blocks:
            if block not in written:
                written.add(block)
                wrapper.header.splice(block)
        sizes = map(wrapper.codegen_sizevar, self._native.sizes)
        return f"{self._native.name}({', '.join([*inputs, *buffers, *sizes])});"

    def _call_in_python(self, wrapper: Any, inputs: list[str], buffers: list[str]) -> str:
        layouts = [(x.get_device(), *x.get_size(), *x.get_stride()) for x in [*self.inputs, *self.allocated]]  # type: ignore[union-attr]
        fixed = not any(getattr(size, "free_symbols", None) for layout in layouts for size in layout)
        name = "cutlass_backend_" + serial.digest(self._program, str(layouts))[:12]
        root = wrapper
        while hasattr(root, "parent_wrapper"):
            root = root.parent_wrapper
        root.add_import_once(f"from {dispatch.__name__} import load as cutlass_backend_load")
        root.add_import_once(f"{name} = cutlass_backend_load({self._program!r}, fixed={fixed})")
        outputs = [
            f"*{buffer}.tensor_split(2, -1)" if output.half else buffer
            for buffer, output in zip(buffers, allocated_outputs(decode(self._program).fusion), strict=True)
        ]
        return f"{name}({', '.join([*inputs, *outputs])})"


def launch_output(tensor: Any) -> Any:
    """The buffer behind one of Inductor's tensors, if one of our launches writes it."""
    while isinstance(tensor, ir.MutableBox | ir.BaseView):
        tensor = tensor.data
    return tensor if isinstance(tensor, _Launch | _FurtherOutput) else None


def _lower(tensors: list[Any], numbers: list[Any], number_slots: list[int], program: str) -> Any:
    node, native = V.graph.current_node, None
    if V.graph.cpp_wrapper:
        values = _merge(*node.meta["eager_input_vals"][0][:3])
        native = admission.native_call(decode(program), values, is_packaged=V.graph.aot_mode)
    if (V.graph.cpp_wrapper and not native) or V.graph.fx_wrapper:
        return lowering.fallback_handler(node.target, add_to_fallback_set=False)(
            tensors, numbers, number_slots, program
        )
    values = tree_leaves(node.meta["val"])
    layouts = [fixed_layout(x, x.shape, x.stride()) for x in values]
    launch = _Launch(
        layouts, [*map(ir.ExternKernel.realize_input, tensors)], [], numbers, number_slots, program, native
    )
    return _result([*map(ir.TensorBox.create, launch.allocated)])


def _lower_into(
    tensors: list[Any], numbers: list[Any], number_slots: list[int], program: str, outs: list[Any], frames: list[int]
) -> list[Any]:
    pairs = zip(outs, _frames(decode(program).fusion, [tensor.get_size() for tensor in tensors], frames), strict=True)
    views = [lowering.as_strided(out, frame.shape, frame.strides) for out, frame in pairs]
    inputs, overwritten = ([*map(ir.ExternKernel.realize_input, each)] for each in (tensors, views))
    _Launch([], inputs, overwritten, numbers, number_slots, program, None)
    return outs


def _constrain(node: Node, tensors: list[Any], *others: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    """Gives each tensor the strides that the rewrite asked for.

    Given a view of values that it has not stored yet, Inductor would compute them once for the view, and again for
    their next reader. So if the view keeps its strides, the tensor behind it is stored first.
    """
    (wanted, *_), _ = node.meta["eager_input_vals"]
    sources = typing.cast(list[Node], node.args[0])
    for tensor, source, value in zip(tensors, sources, wanted, strict=True):
        whole = value_of(base(source))
        # The streams of tokens have a slice each, and so read all of a table between them.
        is_whole = (bytes_of(whole) == bytes_of(value) or move_of(source)) and is_contiguous_or_false(whole)
        if is_view(source) and is_whole and strides_of(value) == strides_of(value_of(source)):
            tensor.realize()
    # Inductor would write a tensor once for each time that it is named, as a gate's A is for each product.
    keys = [(source, strides_of(value)) for source, value in zip(sources, wanted, strict=True)]
    distinct = dict(zip(keys, zip(tensors, wanted, strict=True), strict=True))
    given, asked = map(list, zip(*distinct.values(), strict=True))
    (constrained,), _ = lowering.constrain_to_fake_tensors([given], {}, [asked], {})
    by_key = dict(zip(distinct, constrained, strict=True))
    return ([by_key[key] for key in keys], *others), {}


def fixed_layout(like: Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> Any:
    """Inductor's layout for a tensor with the device and the type of `like`."""
    return ir.FixedLayout(like.device, like.dtype, _sympy(shape), _sympy(strides), sympy.sympify(offset))


def _sympy(sizes: Sequence[Any]) -> list[Any]:
    return [sympy.sympify(expression(size)) for size in sizes]


for _name, _running, _faking, _lowering in (
    ("gemm", _run, _fake, _lower),
    ("gemm_multi", _run, _fake, _lower),
    ("gemm_into", _run_into, lambda *arguments: arguments[-2], _lower_into),
):
    _op = getattr(torch.ops.cutlass_backend, _name).default
    _library.impl(_name, _running, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _faking, lib=_library)
    lowering.register_lowering(_op, type_promotion_kind=None)(_lowering)
    lowering.add_layout_constraint(_op, _constrain)
