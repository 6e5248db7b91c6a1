"""Python runs this as it starts, in every process under `cutlass-backend run`. It waits for the first compilation.

It imports only the standard library, because a script may set environment variables that torch reads on import.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_COMPILER = "torch._inductor.compile_fx"


def _join() -> None:
    if importlib.util.find_spec("cutlass_backend") is None:
        print(f"cutlass-backend: it is not installed for {sys.executable}, so Inductor compiles alone", file=sys.stderr)
        return

    from cutlass_backend.cli import run

    run.join()


def _load_compiler(load: Callable[[ModuleType], None], module: Any) -> None:
    """Our package cannot be imported yet, because torch is in the middle of its own imports."""
    load(module)
    compile_fx, joined = module.compile_fx, False

    @functools.wraps(compile_fx)
    def join_and_compile(*arguments: Any, **keywords: Any) -> Any:
        nonlocal joined
        if joined:
            return compile_fx(*arguments, **keywords)
        _join()
        joined = True
        return module.compile_fx(*arguments, **keywords)  # joining has wrapped it

    module.compile_fx = join_and_compile


class _CompilerFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _COMPILER:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(_load_compiler, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


def _run_the_hidden_module() -> None:
    """Python runs only the first module of this name on its path, and the environment may have one of its own."""
    sys.path.remove(os.path.dirname(__file__))
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _CompilerFinder())
    _run_the_hidden_module()
