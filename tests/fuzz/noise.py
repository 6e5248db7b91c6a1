"""Runs eager code with random rounding errors, to find out how far a correct compiler's results may lie from it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# One unit in the last place. fp32 gets more, since its sums may be added in any order.
_ERRORS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-19}
_TF32_ERROR = 2**-10
_GEMMS = {"mm", "addmm", "bmm", "baddbmm"}
# A compiler may multiply by a rounded reciprocal, even where the quotient is exact.
_NEVER_EXACT = {"div", "mean", "var_mean", "native_layer_norm", "_softmax", "prepare_softmax_online"}


def _floats(*values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.dtype in _ERRORS and x.numel()]


def _widened(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.to(torch.float64, copy=True)
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x


def _in_float64(func, args, kwargs):
    """The op's float results, or None if it has no such form."""
    try:
        results = tree_leaves(func(*tree_map(_widened, args), **tree_map(_widened, kwargs)))
    except (RuntimeError, ValueError):
        return None
    return [x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]


def _equal(x, y):
    return bool(((x == y) | (x.isnan() & y.isnan())).all())


class Noise(TorchDispatchMode):
    """A result that differs from float64's is in doubt, and so is all that is computed from it.

    Such a tensor is disturbed when it is made, and again whenever it is read, since a compiler may round it for one
    reader and not for another. Nothing else is disturbed, so exact programs must match exactly.
    """

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._is_more_exact = seed % 2  # some of eager's ops round several times, and a compiler need not
        self.doubtful = {}  # the tensors are kept, so that their addresses are not used again

    def _disturb(self, x, error=None, floor=0):
        """`floor` allows for cancellation inside an op, as a part of the tensor's mean size."""
        flat = x.new_empty(0).set_(x.untyped_storage())
        sizes = flat.float().abs().nan_to_num(0, 0)
        noise = torch.rand(flat.shape, generator=self._generator).to(x.device) * 2 - 1
        limit = torch.finfo(x.dtype).max
        disturbed = flat + noise * (error or _ERRORS[x.dtype]) * (sizes + floor * sizes.mean())
        flat.copy_(torch.where(flat.isfinite(), disturbed.clamp(-limit, limit), flat))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name in ("_unsafe_view", "set_") or "empty" in name:
            return func(*args, **kwargs)
        arguments = _floats(args, kwargs)
        doubted = [x for x in arguments if x.untyped_storage().data_ptr() in self.doubtful]
        for x in doubted:
            self._disturb(x)
        # Our custom ops and the random ops that we draw never round, and must not run twice.
        may_round = (
            arguments and func.namespace in ("aten", "prims") and torch.Tag.nondeterministic_seeded not in func.tags
        )
        wide = _in_float64(func, args, kwargs) if may_round else None
        result = func(*args, **kwargs)

        is_tf32 = name in _GEMMS and any(x.dtype is torch.float32 and not _equal(x, x.half()) for x in arguments)
        for index, x in enumerate(_floats(result)):
            rounded = may_round and (is_tf32 or name in _NEVER_EXACT or not wide or not _equal(x, wide[index]))
            if rounded:
                if wide and self._is_more_exact:
                    x.copy_(wide[index])
                self._disturb(x, _TF32_ERROR if is_tf32 else None, floor=1 / 8)
            if rounded or doubted:
                self.doubtful[x.untyped_storage().data_ptr()] = x
        return result
