// A wrapper for CPU tensors lacks the declaration that torch's header has for a CUDA one. driver.cpp defines it.
#include_next <cuda.h>

extern "C" int aoti_torch_get_current_cuda_stream(int device, void** stream);
