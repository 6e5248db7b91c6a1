"""Runs one program against eager, and says whose fault each difference is."""

import sys
import traceback
from dataclasses import dataclass, field

import torch

from tests.fuzz import contact, tiers
from tests.fuzz.observe import observe
from tests.fuzz.oracle import Oracle

_CPU_CODEGEN = "exception in the C++ generator"


@dataclass
class Verdict:
    """Faults are descriptions, under names such as "strides of output 0"."""

    ours: dict[str, str] = field(default_factory=dict)
    stock: dict[str, str] = field(default_factory=dict)  # those that Inductor has without our pass too
    invalid: str | None = None  # why eager cannot run the program
    fused: bool = False  # whether a kernel of ours ran
    variants: list[str] = field(default_factory=list)  # those that were taken
    most_variants: int = 0  # that any one GEMM was offered


def _summary(error):
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:300]}"


def _is_in_cpu_codegen(error):
    """Inductor's C++ generator fails on some valid graphs. It never sees ours outside the tests."""
    frames = traceback.extract_tb(getattr(error, "inner_exception", error).__traceback__)
    return bool(frames) and frames[-1].filename.endswith("_inductor/codegen/cpp.py")


def _faults(module, tier, oracles, fusion_pass):
    faults = {}
    with tiers.compiled(module, tier, fusion_pass) as function:
        for call, oracle in enumerate(oracles):
            when = " in the second call" * call
            try:
                seen = observe(module, function, tier.device, call)
            except Exception as error:
                faults[_CPU_CODEGEN if _is_in_cpu_codegen(error) else f"exception{when}"] = _summary(error)
                break
            faults |= {name + when: how for name, how in oracle.differences(seen).items()}
    if tier.device == "cuda":
        torch.cuda.synchronize()  # after a fault on the GPU this raises, so stock Inductor is not blamed for it
    return faults


def judge(module, tier_name):
    """`module` is a loaded Program."""
    tier = tiers.TIERS[tier_name]
    with tiers.tf32():
        try:
            oracles = [Oracle(module, tier.device, call) for call in range(2 if module.settings.dynamic else 1)]
        except Exception as error:
            return Verdict(invalid=_summary(error))
        fusion_pass = contact.forced_pass(module.settings, tier.device)
        with contact.watching() as launches:
            faults = _faults(module, tier, oracles, fusion_pass)
        verdict = Verdict(fused=bool(launches), variants=contact.taken())
        verdict.most_variants = max(fusion_pass.offered, default=0)
        if failures := contact.failed_candidates():
            verdict.ours["candidates"] = failures[0]

        theirs = _faults(module, tier, oracles, None) if faults else {}
    for name, how in faults.items():
        # Where stock Inductor raises, it shows nothing to compare with.
        is_shared = name in theirs or "exception" in theirs or (name.endswith("call") and _raised_later(theirs))
        (verdict.stock if is_shared or name == _CPU_CODEGEN else verdict.ours)[name] = how
    return verdict


def _raised_later(faults):
    return "exception in the second call" in faults


def replay(tier_name):
    """Judges the reproducer that is being run as a script."""
    verdict = judge(sys.modules["__main__"], tier_name)
    print(verdict)
    sys.exit(bool(verdict.ours or verdict.invalid))
