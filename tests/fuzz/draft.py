"""A program while it is being drawn. Each line runs at once, so a step can look at the real values."""

import itertools
import math

from tests.fuzz.data import LAYOUTS, Maker, making
from tests.fuzz.ops import TAGS
from tests.fuzz.program import HEADER, Line, Program

_PEAK = 128  # a value with larger elements is not used again, so that nothing overflows by accident
_EVEN, _ODD = (8, 16, 16, 16, 24, 32, 32, 72), (1, 3, 5, 10, 12, 13, 20, 20)


class Unfit(Exception):
    """The step cannot be taken here."""


class Size(int):
    """A size in the first call. `later` is what it is in the second."""

    def __new__(cls, first, later=None):
        size = super().__new__(cls, first)
        size.later = first if later is None else later
        return size

    def times(self, factor, plus=0):
        return Size(self * factor + plus, self.later * factor + plus)


def pairs(shape):
    return [(int(size), getattr(size, "later", size)) for size in shape]


class Value(str):
    """The name of a tensor in the program."""

    def __new__(cls, name, tensors):
        value = super().__new__(cls, name)
        value.tensors, value.tensor, value.dtype, value.dim = tensors, tensors[0], tensors[0].dtype, tensors[0].dim()
        value.shape = [Size(*sizes) for sizes in zip(tensors[0].shape, tensors[-1].shape, strict=True)]
        return value

    @property
    def is_static(self):
        return all(size == size.later for size in self.shape)

    @property
    def is_finite(self):
        return all(bool(x.isfinite().all()) for x in self.tensors)

    @property
    def is_whole(self):
        return self.is_finite and all(bool((x == x.float().round()).all()) for x in self.tensors)

    @property
    def is_writable(self):
        """Whether each element has an address of its own."""
        for x in self.tensors:
            span = 1
            for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
                if size > 1 and stride < span:
                    return False
                span += stride * (size - 1)
        return True

    def shares_memory(self, other):
        return self.tensor.untyped_storage().data_ptr() == other.tensor.untyped_storage().data_ptr()


class Draft:
    def __init__(self, rng, settings, dtype, training, special):
        self.rng, self.settings, self.dtype = rng, settings, dtype
        self.training = training
        self.special = special  # whether inputs may hold NaN and infinities
        self._lines, self._results, self._numbers = [], [], itertools.count()
        self._tags = itertools.cycle(TAGS)
        self._restart([])

    def _restart(self, lines):
        self._scopes = [{"make": Maker(call=call)} for call in range(2 if self.settings.dynamic else 1)]
        for scope in self._scopes:
            exec(HEADER, scope)
        self._lines = []
        for line in lines:
            self._add(line)

    def _add(self, line):
        try:
            for scope in self._scopes:
                exec(str(line), scope)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit from error
        self._lines.append(line)
        return line.name and self._value(line.name)

    def _value(self, name):
        return Value(name, [scope[name] for scope in self._scopes])

    def take(self, step, midway=False):
        """Adds all of the step's lines or none, and says which. They go at the end, or `midway` after any value."""
        lines, results = list(self._lines), list(self._results)
        places = [index + 1 for index, line in enumerate(lines) if (line.name or "").startswith("v")]
        place = self.rng.choice(places) if midway else len(lines)
        try:
            if midway:
                self._restart(lines[:place])
                self._results = [name for name in results if name in self._scopes[0]] + [lines[place - 1].name]
            result = step(self)
            for line in lines[place:]:
                self._add(line)
        except Unfit:
            self._restart(lines)
            return False
        finally:
            self._results = results
        if result:
            self._results.insert(0 if midway else len(results), str(result))
        return True

    def finish(self):
        """The outputs are all values that nothing reads, and a few others."""
        inputs = tuple(line for line in self._lines if (line.name or "").startswith("x"))
        body = tuple(line for line in self._lines if line not in inputs)
        read = {name for line in body if line.name for name in line.reads}
        names = [line.name for line in body if line.name]
        outputs = [name for name in names if name not in read or self.chance(0.2 if name in self._results else 0.04)]
        return Program(inputs, body, tuple(outputs), self.settings)

    # What follows is for steps.

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *options):
        return self.rng.choice(options)

    def tag(self):
        return repr(next(self._tags))

    def let(self, code):
        """Adds an assignment, and returns its value."""
        return self._add(Line(f"v{next(self._numbers)}", code))

    def do(self, code):
        self._add(Line(None, code))

    def size(self, varying=0.15):
        """A new size. With the given probability it changes between the calls of a dynamic program."""
        size = self.rng.choice(_EVEN if self.chance(0.65) else _ODD)
        varies = self.settings.dynamic and size > 1 and self.chance(varying)
        return Size(size, size + self.one_of(8, 8, 3) if varies else size)

    def input(self, shape, dtype=None, peak=1, plain=False):
        """A new argument of the program. Unless it is plain, it may lie in memory in an odd way."""
        number, dtype = next(self._numbers), dtype or self.dtype
        is_float = dtype.is_floating_point and dtype.itemsize > 1
        layout = None
        if shape and not plain and self.chance(0.3):
            layout = self.rng.choice(LAYOUTS if len(shape) > 1 else LAYOUTS[1:])
        special, grad = (is_float and on and self.chance(0.5) for on in (self.special, self.training))
        code = making(number, pairs(shape), dtype, peak=peak > 1 and peak, layout=layout, special=special, grad=grad)
        return self._add(Line(f"x{number}", code))

    def alias(self, code):
        """A new argument that is a view of another."""
        return self._add(Line(f"x{next(self._numbers)}", code))

    def _is_tame(self, value):
        """Whether it is a float that further arithmetic can take."""
        if not value.dtype.is_floating_point or value.dtype.itemsize == 1:
            return False
        tensors = (x.detach().nan_to_num(0, 0, 0) if self.special else x.detach() for x in value.tensors)
        return all(0 < x.numel() <= 8192 and x.abs().max() <= _PEAK for x in tensors)

    def pick(self, fits=lambda value: True, recent=0.7):
        """A float tensor that the program has. With the given probability, the latest results are tried first."""
        names = [line.name for line in self._lines if line.name]
        self.rng.shuffle(names)
        if self.chance(recent):
            names = self._results[::-1] + names
        elif self.chance(0.6):
            names = self.rng.sample(self._results, len(self._results)) + names
        for value in map(self._value, names):
            if self._is_tame(value) and fits(value):
                return value
        raise Unfit

    def existing(self, shape, dtype=None):
        """A tensor of this shape that the program has, or None."""
        try:
            return self.pick(lambda x: pairs(x.shape) == pairs(shape) and x.dtype == (dtype or x.dtype), recent=0)
        except Unfit:
            return None

    def spell(self, sizes):
        """Source for a list of sizes, which holds in both calls."""
        values = [self._value(line.name) for line in self._lines if line.name]
        known = {pair: f"{x}.shape[{dim}]" for x in values[::-1] for dim, pair in enumerate(pairs(x.shape))}
        if any(first != later and (first, later) not in known for first, later in pairs(sizes)):
            raise Unfit
        return "[" + ", ".join(str(a) if a == b else known[a, b] for a, b in pairs(sizes)) + "]"


def count(shape):
    """The number of elements, as a Size."""
    return Size(*(math.prod(sizes) for sizes in zip((1, 1), *pairs(shape), strict=True)))
