from cutlass_backend.autotune.measure.gpu import Gpu as Gpu  # alias
