"""Turns a kernel's rendered source into C++ that g++ takes. Only what has no spelling in plain C++ is replaced."""

import re

from tests.emulator.errors import EmulationError


def _packed(name: str, bits: int) -> str:
    return f"%0 = encode(Type::{name}, %1) << {bits} | encode(Type::{name}, %2)"


def _difference(name: str) -> str:
    low, high = (f"decode(Type::{name}, %0 >> {shift}) - decode(Type::{name}, %1 >> {shift})" for shift in (0, 16))
    return f"%0 = encode(Type::{name}, {high}) << 16 | encode(Type::{name}, {low})"


def _fused(shift: int) -> str:
    x, y, z = (f"decode(Type::BF16, %{operand} >> {shift})" for operand in range(3))
    return f"encode(Type::BF16, {x} * {y} + {z})"


# Each inline assembly statement, and the C++ that does the same. The approximate instructions are exact here.
_PTX = {
    "cvt.rn.bf16x2.f32 %0, %1, %2;": _packed("BF16", 16),
    "cvt.rn.f16x2.f32 %0, %1, %2;": _packed("F16", 16),
    "{.reg .f16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h};}": _packed("F16", 16),
    "cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;": _packed("E4M3", 8),
    "cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;": _packed("E5M2", 8),
    "cvt.rn.f16x2.e4m3x2 %0, %1;": (
        "%0 = encode(Type::F16, decode(Type::E4M3, %1 >> 8)) << 16 | encode(Type::F16, decode(Type::E4M3, %1))"
    ),
    "{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}": (
        "%0 = decode(Type::F16, %2), %1 = decode(Type::F16, %2 >> 16)"
    ),
    "sub.bf16x2 %0, %0, %1;": _difference("BF16"),
    "fma.rn.bf16x2 %0, %0, %1, %2;": f"%0 = {_fused(16)} << 16 | {_fused(0)}",
    "sub.f16x2 %0, %0, %1;": _difference("F16"),
    "lop3.b32 %0, %0, %1, %2, 0xea;": "%0 = (%0 & %1) | %2",
    "max.NaN.f32 %0, %0, %1;": "%0 = isnan(%0) || isnan(%1) ? NAN : fmaxf(%0, %1)",
    "min.NaN.f32 %0, %0, %1;": "%0 = isnan(%0) || isnan(%1) ? NAN : fminf(%0, %1)",
    "ex2.approx.ftz.f32 %0, %0;": "%0 = exp2f(%0)",
    "tanh.approx.f32 %0, %0;": "%0 = tanhf(%0)",
    "sqrt.approx.f32 %0, %0;": "%0 = sqrtf(%0)",
    "rcp.approx.ftz.f32 %0, %0;": "%0 = 1.f / %0",
    "div.full.f32 %0, %0, %1;": "%0 /= %1",
    "atom.acq_rel.gpu.add.u64 %0, [%1], 1;": "%0 = (*%1)++",
    # With no caches and one kernel at a time, these have no effect.
    "prefetch.tensormap [%0];": "",
    "prefetch.global.L2 [%0];": "",
    "griddepcontrol.wait;": "",
    "griddepcontrol.launch_dependents;": "",
}

_ASM = re.compile(r'\basm(?:\s+volatile)?\s*\(\s*"([^"]*)"([^;]*)\);')
_OPERAND = re.compile(r'"[=+]?\w"\s*(\(.*?\))\s*(?=,\s*"|:[^:]|::\s*"|$)', re.DOTALL)
_TYPE = "BF16|F16|E4M3|E5M2|TF32|S8"
_ATOM = re.compile(rf"\bMMA_64x(\d+)x\d+_[FS]32({_TYPE})({_TYPE})_([SR])S(?:_TN)?(?:<(.*)>)?;")


def _statement(match: re.Match[str]) -> str:
    if match[1] not in _PTX:
        raise EmulationError(f"the emulator does not know the PTX `{match[1]}`; add it to _PTX in {__file__}")
    operands = _OPERAND.findall(match[2])
    code = re.sub(r"%(\d)", lambda number: operands[int(number[1])], _PTX[match[1]])
    return f"[&] {{ using namespace emulator; {code}; }}();"


def _atom(match: re.Match[str]) -> str:
    n, a, b, source, majors = match.groups()
    arguments = [n, f"emulator::Type::{a}", f"emulator::Type::{b}", str(source == "R").lower(), majors]
    return f"Atom<{', '.join(filter(None, arguments))}>;"


def translate(flattened: str) -> str:
    text = re.sub(r"^#include <(cute|cutlass)/.*", "", flattened, flags=re.MULTILINE)
    text = _ATOM.sub(_atom, _ASM.sub(_statement, text))
    text = re.sub(r"extern __shared__ .*char (\w+)\[\];", r"char* const \1 = emulator::shared_memory();", text)
    text = re.sub(r"__grid_constant__ (\S+)", r"\1&", text)
    return text + 'extern "C" const size_t parameter_bytes = sizeof(Kernel::Arguments);\n'
