// Exits with 0 if the CUDA part links, loads and refuses a host pointer. It needs no GPU.

#include <wigwag/cuda.h>

int main() {
  float onHost = 0;
  try {
    static_cast<void>(wigwag::CudaDevicePointer<float>::create(&onHost, 1));
    return 1;
  } catch (const wigwag::Error&) {
    return 0;
  }
}
