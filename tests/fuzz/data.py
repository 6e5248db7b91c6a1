"""The tensors that a program is called with. They hold small whole numbers, on which all precisions agree."""

import math
from dataclasses import dataclass

import torch

LAYOUTS = ("transposed", "padded", "offset")


@dataclass(frozen=True)
class Maker:
    device: str = "cpu"
    call: int = 0  # a size that is given as a pair has its first value in call 0, and its second in call 1
    mark: bool = False  # whether such sizes are marked as dynamic

    def __call__(self, seed, shape, dtype, peak=1, layout=None, special=False, grad=False):
        sizes = [size[self.call] if isinstance(size, tuple) else size for size in shape]
        generator = torch.Generator().manual_seed(seed)

        def filled(*sizes):
            values = torch.randint(-peak, peak + 1, sizes, generator=generator).float()
            for value in (math.nan, math.inf, -math.inf) if special else ():
                if torch.rand((), generator=generator) < 0.6:
                    values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = value
            return values.to(dtype).to(self.device)

        if layout == "transposed":
            tensor = filled(*sizes[:-2], sizes[-1], sizes[-2]).mT
        elif layout in ("padded", "offset"):
            start = int(layout == "offset")
            tensor = filled(*sizes[:-1], sizes[-1] + 16)[..., start : start + sizes[-1]]
        else:
            tensor = filled(*sizes)
        tensor = tensor.detach().requires_grad_(grad)
        for dim, size in enumerate(shape):
            if self.mark and isinstance(size, tuple):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return tensor


def making(seed, shape, dtype, **options):
    """The source of a call of a Maker. Each of the sizes is a pair."""
    sizes = [first if first == second else (first, second) for first, second in shape]
    named = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    return f"make({seed}, {sizes}, {dtype}{named})"
