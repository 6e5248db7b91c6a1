from cutlass_backend.autotune.measure.tensors import Request, Tensors  # alias

__all__ = ["Request", "Tensors"]
