"""The ways to compile a program. They differ only in the device, and in whether Inductor generates code."""

import contextlib
from dataclasses import dataclass

import torch
from torch._inductor.compile_fx import compile_fx

from tests.fuzz import contact


@dataclass(frozen=True)
class Tier:
    device: str
    generates_code: bool


TIERS = {"interpreted": Tier("cpu", False), "codegen": Tier("cpu", True), "gpu": Tier("cuda", True)}

_INDUCTOR = {
    "fallback_random": True,  # random ops then give eager's numbers, if they run in eager's order
    "shape_padding": False,  # it is decided by timing, so a seed would not repeat
    "fx_graph_cache": False,
    "compile_threads": 1,
    "triton.autotune_pointwise": False,
    "cpp.threads": 1,
    "cpp.vec_isa_ok": False,
}


@contextlib.contextmanager
def compiled(module, tier, fusion_pass):
    """Yields the module's function, compiled. With no pass, that is stock Inductor under the same settings."""
    settings = module.settings
    patches = _INDUCTOR | {
        "post_grad_custom_post_pass": fusion_pass,
        "joint_custom_pre_pass": fusion_pass and contact.joint_pass(fusion_pass, settings.low_memory),
        "emulate_precision_casts": settings.emulate_casts,
        "reorder_for_locality": settings.reorder,
        "reorder_for_peak_memory": settings.reorder,
    }
    inner = {} if tier.generates_code else {"inner_compile": contact.without_codegen}

    def backend(graph, examples):
        return compile_fx(graph, examples, **inner)

    torch._dynamo.reset()
    with torch._inductor.config.patch(patches), torch._functorch.config.patch(enable_autograd_cache=False):
        yield torch.compile(module.function, backend=backend, dynamic=settings.dynamic == "all")


@contextlib.contextmanager
def tf32():
    """We take fp32 GEMMs only where TF32 is allowed."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before
