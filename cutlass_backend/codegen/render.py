"""Fills in the templates. A kernel's source is a pure function of its spec."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from cutlass_backend.codegen import slots
from cutlass_backend.codegen.functor import functor
from cutlass_backend.kernels import FAMILIES
from cutlass_backend.kernels.spec import KernelSpec
from cutlass_backend.version import TEMPLATES

INCLUDE = TEMPLATES / "include"
_OUR_INCLUDE = re.compile(r"^#include <(cutlass_backend/.+)>$", re.MULTILINE)


def _bits(flags: Sequence[bool]) -> str:
    return bin(sum(flag << index for index, flag in enumerate(flags)))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
    )
    environment.filters |= {"bits": _bits, "routing": slots.routing}
    return environment


def render_template(template: str, /, **variables: Any) -> str:
    return _environment().get_template(template).render(variables) + "\n"


@functools.cache
def _template_at(path: Path) -> jinja2.Template:
    """It may lie anywhere, and can still include those in our folder."""
    return _environment().from_string(path.read_text())


@functools.lru_cache(maxsize=1024)
def render(spec: KernelSpec) -> str:
    variables = {"name": spec.name, "problem": spec.problem, "product": spec.problem.product}
    variables |= functor(spec.problem, spec.approximates)
    if spec.tiling is None:
        return render_template("pointwise.cu.j2", **variables)
    family = FAMILIES[spec.family]
    config = family.configure(spec.problem, spec.tiling, spec.arch)
    return _template_at(family.template).render(variables, tiling=spec.tiling, config=config) + "\n"


@functools.cache
def render_launcher() -> str:
    return (TEMPLATES / "launcher.cpp").read_text()


@functools.cache
def _header(name: str) -> str:
    return (INCLUDE / name).read_text().replace("#pragma once\n", "")


def flatten(source: str) -> str:
    """`source` with each of our headers pasted in where it is first included."""
    seen: set[str] = set()

    def paste(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _OUR_INCLUDE.sub(paste, _header(match[1]))

    return _OUR_INCLUDE.sub(paste, source)
