import re
import subprocess
import sys

from cutlass_backend.version import PACKAGE

# A module may import from its own layer and from those before it.
LAYERS = [
    {"errors", "version", "serial", "options", "config", "process"},
    *({name} for name in ("ir", "kernels", "codegen", "jit", "runtime", "autotune")),
    {"reporting", "presentation"},
    *({name} for name in ("inductor", "direct", "__init__", "cli", "__main__")),
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}


def test_imports_run_one_way():
    for path, text in SOURCES.items():
        names = re.findall(r"from cutlass_backend\.(\w+)", text)
        names += [name for line in re.findall(r"from cutlass_backend import (.+)", text) for name in line.split(", ")]
        level = LEVELS[path.parts[0].removesuffix(".py")]
        assert [name for name in names if LEVELS.get(name, LEVELS["__init__"]) > level] == [], path


def test_only_one_package_knows_inductor_and_none_its_cutlass_backend():
    assert {path.parts[0] for path, text in SOURCES.items() if re.search(r"(from|import) torch._inductor", text)} == {
        "inductor"
    }
    assert not any(
        re.search(r"_inductor\.codegen|import cutlass(_library|_cppgen)?\b", text) for text in SOURCES.values()
    )


def test_importing_starts_nothing():
    script = """
import sys, cutlass_backend, cutlass_backend.jit.server
assert "torch" not in sys.modules
import torch
def forbidden(*_): raise SystemExit("CUDA was initialised")
torch.cuda._lazy_init = torch._C._cuda_init = forbidden
import cutlass_backend.inductor.backend, cutlass_backend.cli, cutlass_backend.direct
cutlass_backend.enable()
print(cutlass_backend.report())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("No GEMM has been compiled"), done.stderr
