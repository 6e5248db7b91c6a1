"""cuBLASLt on the CPU, as its manual defines it: column-major matrices at raw addresses. The enums are nvmath's own."""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from cutlass_backend.autotune import cublaslt as contender
from cutlass_backend.autotune.measure.tensors import Tensors
from cutlass_backend.runtime import cublaslt, dispatch


def tensor_at(address, dtype, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class FakeLibrary:
    def __init__(self):
        self._real = pytest.importorskip("nvmath.bindings.cublasLt")
        types = pytest.importorskip("nvmath").CudaDataType
        names = {"R_16F": "half", "R_16BF": "bfloat16", "R_32F": "float", "R_64F": "double", "C_32F": "cfloat"}
        names |= {"C_64F": "cdouble", "R_8I": "int8", "R_32I": "int32", "R_8F_E4M3": "float8_e4m3fn"}
        self._dtypes = {types[f"CUDA_{name}"]: getattr(torch, dtype) for name, dtype in names.items()}
        self._ids, self.objects, self.calls = itertools.count(1), {}, []
        self.version, self.drops_nan = 130100, False
        self.matrix_layout_destroy = self.matmul_desc_destroy = self.matmul_preference_destroy = self.objects.pop
        self.matrix_layout_set_attribute = self._setter(self._real.get_matrix_layout_attribute_dtype)
        self.matmul_desc_set_attribute = self._setter(self._real.get_matmul_desc_attribute_dtype)
        self.matmul_preference_set_attribute = self._setter(self._real.get_matmul_preference_attribute_dtype)

    def __getattr__(self, name):
        return getattr(self._real, name)

    def _new(self, **fields):
        self.objects[key := next(self._ids)] = SimpleNamespace(**fields)
        return key

    def _setter(self, dtype_of):
        def set_attribute(target, attribute, address, size):
            assert size == dtype_of(attribute)().itemsize, attribute
            setattr(self.objects[target], attribute.name, int.from_bytes(ctypes.string_at(address, size), "little"))

        return set_attribute

    def get_version(self):
        return self.version

    def create(self):
        return 0

    def matmul_preference_create(self):
        return self._new()

    def matmul_desc_create(self, compute, scale):
        return self._new(compute=compute, scale=self._dtypes[scale])

    def matrix_layout_create(self, dtype, rows, columns, pitch):
        return self._new(dtype=self._dtypes[dtype], rows=rows, columns=columns, pitch=pitch)

    def matmul_algo_get_heuristic(self, handle, operation, a, b, c, d, preference, wanted, results, count):
        self.preference, ctypes.c_int32.from_address(count).value = self.objects[preference], 3
        for rank, proposal in enumerate(self._real.MatmulHeuristicResult.from_ptr(results, 3)):
            ctypes.c_uint64.from_address(proposal.ptr).value, proposal.workspace_size = rank, 1024 * rank

    def matmul_algo_cap_get_attribute(self, algorithm, attribute, address, size, written):
        ctypes.c_int32.from_address(address).value = 1

    def _matrix(self, address, layout, transposed=False):
        it = self.objects[layout]
        matrix = tensor_at(
            address, it.dtype, (it.BATCH_COUNT, it.rows, it.columns), (it.STRIDED_BATCH_OFFSET, 1, it.pitch)
        )
        return matrix.mT if transposed else matrix

    def matmul(self, handle, operation, alpha, a, in_a, b, in_b, beta, c, in_c, d, in_d, algorithm, scratch, size, _):
        it, rank, out = self.objects[operation], ctypes.c_uint64.from_address(algorithm).value, self._matrix(d, in_d)
        assert (size, bool(scratch)) == (1024 * rank, bool(rank))
        epilogue, wide = self.Epilogue(it.EPILOGUE).name, torch.promote_types(it.scale, torch.float64)
        self.calls.append((epilogue, rank))
        alpha, beta = (tensor_at(address, it.scale, (), ()).to(wide) for address in (alpha, beta))
        for name in vars(it).keys() & {"A_SCALE_POINTER", "B_SCALE_POINTER"}:
            alpha = alpha * tensor_at(getattr(it, name), torch.float32, (), ())
        result = alpha * (self._matrix(a, in_a, it.TRANSA).to(wide) @ self._matrix(b, in_b, it.TRANSB).to(wide))
        result = result + beta * self._matrix(c, in_c) if beta else result
        if "BIAS" in epilogue:
            result = result + tensor_at(it.BIAS_POINTER, out.dtype, (out.shape[1], 1), (1, 0))
        if "RELU" in epilogue:
            result = (result.nan_to_num() if self.drops_nan else result).relu()
        out.copy_(F.gelu(result, approximate="tanh") if "GELU" in epilogue else result)


def install(monkeypatch, device):
    """Puts a fake library, and the CPU, in the place of the real ones."""
    library = FakeLibrary()
    for module in (cublaslt, contender):
        monkeypatch.setattr(module, "bindings", lambda: library)
    monkeypatch.setattr(cublaslt, "_current_stream", lambda _: 0)
    monkeypatch.setattr(contender, "Tensors", lambda _: Tensors(torch.device("cpu")))
    monkeypatch.setattr(dispatch, "describe_device", lambda _: device)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    return library
