"""Every option, with its default and its validation."""

import dataclasses
import difflib
import functools
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cutlass_backend.errors import OptionError

ENVIRONMENT_PREFIX = "CUTLASS_BACKEND_"
# Each is a package in kernels/. They are listed here so that options can be checked without importing torch.
BUILT_IN_FAMILIES = ("lean", "collective", "sm80")
_LIBRARIES = ("cublaslt", "inductor")  # the contenders that are not our kernels
RANKERS = ("model", "nvmatmulheuristics")
ALL_CANDIDATES = 10**6
THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+"  # a number such as 16,384
_IMPLAUSIBLE_ROWS = 10**7

_families = list(BUILT_IN_FAMILIES)


def add_family(name: str) -> None:
    """Lets the `contenders` option name a family. `kernels.register` calls it."""
    if not re.fullmatch(r"[a-z][a-z0-9]*", name) or name in (*_LIBRARIES, "all", "pointwise"):
        raise ValueError(f"{name!r} cannot name a kernel family: use lowercase letters and digits, and a new word")
    if name not in _families:
        _families.append(name)


def all_contenders() -> tuple[str, ...]:
    return (*_families, *_LIBRARIES)


@dataclass(frozen=True)
class TuneSize:
    """Sizes at which to tune a GEMM with dynamic shapes. One that is left out keeps its value from the first call."""

    batch: int | None = None
    m: int | None = None
    n: int | None = None
    k: int | None = None


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def _frozen(value: Any) -> bool | Literal["strict"]:
    try:
        return "strict" if str(value).strip().lower() == "strict" else _flag(value)
    except ValueError:
        raise ValueError('expected true, false or "strict"') from None


def _ungrouped(text: str) -> str:
    """The text without the thousands separators of the number that it starts with."""
    return re.sub(rf"^{THOUSANDS}(?![\d,])", lambda number: number[0].replace(",", ""), text.strip())


def _real(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(_ungrouped(value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return math.nan


def _whole(low: int, high: float = math.inf) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value.strip()):
            raise ValueError("the point could mark decimals or thousands; write the whole number without it")
        number = _real(value)
        if not (number.is_integer() and low <= number <= high):
            raise ValueError(f"expected a whole number from {low}" + (f" to {high}" if high < math.inf else " up"))
        return int(number)

    return parse


def _candidate_count(value: Any) -> int:
    try:
        return ALL_CANDIDATES if str(value).strip().lower() == "all" else _whole(1)(value)
    except ValueError as error:
        raise ValueError(f'{error}, or "all"') from None


def _seconds(value: Any) -> float:
    if not 0 < _real(value) <= 1e6:
        raise ValueError("expected a number of seconds, above 0 and at most 1000000")
    return _real(value)


def byte_count(value: Any) -> int:
    """A size such as 1048576, "500 MB" or "2GiB"."""
    text = _ungrouped(str(value)).lower()
    match = re.fullmatch(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?", text)
    if not match:
        raise ValueError("expected a size such as 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("expected a path")
    return Path(os.path.expanduser(value)).absolute()


def _items(value: Any) -> list[Any]:
    """A list, or one typed as text: `a,b`, `a b` or `["a", "b"]`."""
    if isinstance(value, str):
        return re.findall(r"""[^\s,;'"]+""", re.sub(r"^\s*[\[(](.*)[\])]\s*$", r"\1", value))
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _contenders(value: Any) -> tuple[str, ...]:
    names, known = [str(name).lower() for name in _items(value)], all_contenders()
    if not names or not set(names) <= {*known, "all"}:
        raise ValueError(f'expected one or more of {", ".join(known)}, or "all"')
    return tuple(name for name in known if name in names or "all" in names)


def _one_of(words: Sequence[str]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"expected {' or '.join(words)}")
        return word

    return parse


def _pattern(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"\w+([,;\s]+\w+)+", value):
        raise ValueError(f"expected a regular expression, not a list; write {'|'.join(_items(value))!r}")
    try:
        return str(re.compile(value).pattern)
    except (re.error, TypeError) as error:
        raise ValueError(f"expected a regular expression ({error})") from None


def _command(value: Any) -> tuple[str, ...]:
    return tuple(shlex.split(value)) if isinstance(value, str) else tuple(map(str, _items(value)))


def are_powers_of_two(digits: Iterable[str]) -> bool:
    return all(int(each).bit_count() == 1 for each in digits)


def _typed_sizes(text: str) -> list[str]:
    """Sizes that are typed as text, where a comma may separate two sizes or the thousands of one."""
    if "{" in text:
        return _items(json.loads(text))

    def settle(match: re.Match[str]) -> str:
        pieces = match[0].split(",")
        joined, grouped = "".join(pieces), re.fullmatch(THOUSANDS, match[0])
        if any(re.match(r"0\d", piece) for piece in pieces):  # as in 4,096
            if grouped:
                return joined
            raise ValueError("commas separate both sizes and thousands; separate the sizes with spaces")
        is_list = text.lstrip().startswith(("[", "(")) or are_powers_of_two(pieces) or int(joined) >= _IMPLAUSIBLE_ROWS
        is_list = is_list or 100 <= int(pieces[0]) < int(pieces[1])  # as in 256,384
        if grouped and not is_list:
            raise ValueError(f"{match[0]} could be one size or several; write {joined}, or {', '.join(pieces)!r}")
        return match[0]

    return _items(re.sub(r"\d+(?:,\d+)+", settle, text))


def _tune_sizes(value: Any) -> tuple[TuneSize, ...]:
    def one(item: Any) -> TuneSize:
        if isinstance(item, TuneSize):
            return item
        sizes = {str(name).lower(): size for name, size in item.items()} if isinstance(item, Mapping) else {"m": item}
        if not set(sizes) <= {"batch", "m", "n", "k"}:
            raise ValueError("expected values of M, or dicts with the keys batch, m, n and k")
        return TuneSize(**{name: _whole(1)(size) for name, size in sizes.items()})

    return tuple(map(one, _typed_sizes(value) if isinstance(value, str) else _items(value)))


def _default_cache_dir() -> Path:
    return _path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cutlass_backend"


def _option(default: Any, parse: Callable[[Any], Any], unset: str = "none") -> Any:
    """`unset` is the manual's word for an empty default. It can be typed back in, and so can "none"."""
    return field(default=default, metadata={"parse": parse, "unset": unset})


@dataclass(frozen=True)
class Options:
    """docs/options.md says what each one does."""

    # What is fused
    min_gemm_size: int | None = _option(None, _whole(0), "by size")
    epilogue_fusion: bool = _option(True, _flag)
    aux_inputs: bool = _option(True, _flag)
    fast_math: bool = _option(True, _flag)
    loss_memory: str = _option("default", _one_of(("default", "low")))
    # Tuning
    max_autotune: bool = _option(False, _flag)
    contenders: tuple[str, ...] = field(default_factory=all_contenders, metadata={"parse": _contenders})
    max_candidates: int | None = _option(None, _candidate_count, "by mode")
    ranker: str = _option(RANKERS[0], _one_of(RANKERS))
    split_k: bool = _option(True, _flag)
    allow_kernels: str | None = _option(None, _pattern)
    deny_kernels: str | None = _option(None, _pattern)
    tune_sizes: tuple[TuneSize, ...] = _option((), _tune_sizes)
    autotune_timeout: float = _option(30.0, _seconds)
    frozen: bool | Literal["strict"] = _option(False, _frozen)
    # Building
    compile_threads: int | None = _option(None, _whole(1), "the cores")
    compile_timeout: float = _option(600.0, _seconds)
    cuda_home: Path | None = _option(None, _path, "found")
    cutlass_dir: Path | None = _option(None, _path, "the wheel")
    compiler_launcher: tuple[str, ...] = _option((), _command)
    optimization_level: int = _option(3, _whole(0, 3))
    line_info: bool = _option(False, _flag)
    # Storage and debugging
    cache_dir: Path = field(default_factory=_default_cache_dir, metadata={"parse": _path})
    cache_size_limit: int = _option(2 * 10**9, byte_count)
    autotune_log: Path | None = _option(None, _path)
    generate_standalone: bool = _option(False, _flag)
    check_arguments: bool = _option(False, _flag)
    progress: bool = _option(True, _flag)


FIELDS = {option.name: option for option in dataclasses.fields(Options)}

# These say how one machine does its work. They have no part in what a tuned graph is.
_LOCAL = (
    *("autotune_timeout", "frozen", "compile_threads", "compile_timeout", "cuda_home", "cutlass_dir"),
    *("compiler_launcher", "cache_dir", "cache_size_limit", "autotune_log", "progress"),
)


def portable(options: Options) -> list[Any]:
    """The values of the options that shape a compiled graph, wherever it is compiled."""
    return [getattr(options, name) for name in FIELDS if name not in _LOCAL]


def unknown(name: str, known: Iterable[str]) -> OptionError:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return OptionError(f"unknown option {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else ""))


def _parse(name: str, value: Any, spelled: str) -> Any:
    option, word = FIELDS[name], value.strip().lower() if isinstance(value, str) else None
    if option.default in (None, ()) and (value is None or word in ("none", option.metadata["unset"])):
        return option.default
    try:
        return option.metadata["parse"](value)
    except (ValueError, OverflowError) as error:
        raise OptionError(f"{spelled}={value!r}: {error}") from None


def validate(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, each in its option's own type."""
    for name in values.keys() - FIELDS.keys():
        raise unknown(name, FIELDS)
    return {name: _parse(name, value, name) for name, value in values.items()}


@functools.cache
def _variables() -> dict[str, str]:
    return {ENVIRONMENT_PREFIX + name.upper(): name for name in FIELDS}


def from_environment() -> dict[str, Any]:
    """The options that environment variables set. An empty variable counts as unset."""
    values = {}
    for variable, text in os.environ.items():
        if variable.startswith(ENVIRONMENT_PREFIX) and text.strip():
            if variable not in _variables():
                raise unknown(variable, _variables())
            # Environment files pass quotes on as part of the value.
            unquoted = re.sub(r"""^(["'])([^"']*)\1$""", r"\2", text.strip())
            values[_variables()[variable]] = _parse(_variables()[variable], unquoted, variable)
    return values
