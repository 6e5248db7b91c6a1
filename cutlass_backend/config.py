"""The process-wide settings.

Read or assign an option as an attribute of this module, or change it for a while with `patch`. Code overrides the
environment, and `torch.compile(options=...)` overrides both.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from cutlass_backend import options

_assigned: dict[str, Any] = {}


def current(**overrides: Any) -> options.Options:
    """A snapshot of all options."""
    return options.Options(**{**options.from_environment(), **_assigned, **options.validate(overrides)})


@contextlib.contextmanager
def patch(**changes: Any) -> Iterator[None]:
    """Sets options for the graphs that are compiled inside the `with` block."""
    parsed = options.validate(changes)
    before = {name: _assigned[name] for name in parsed.keys() & _assigned.keys()}
    _assigned.update(parsed)
    try:
        yield
    finally:
        for name in parsed:
            _assigned.pop(name, None)
        _assigned.update(before)


class _Settings(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in options.FIELDS:
            raise AttributeError(str(options.unknown(name, options.FIELDS)))
        return getattr(current(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or name in vars(self):
            super().__setattr__(name, value)
        else:
            _assigned.update(options.validate({name: value}))


sys.modules[__name__].__class__ = _Settings
