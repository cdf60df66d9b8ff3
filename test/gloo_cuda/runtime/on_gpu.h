#pragma once

#include <gtest/gtest.h>
#include <wigwag/cuda.h>

#include "test/gloo_cuda/runtime/kernels.h"

namespace wigwag::test {

class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (platform.deviceCount() == 0)
      GTEST_SKIP() << "this machine has no GPU: " << platform.whyNoDevices();
  }

  template <class T>
  std::vector<T> fetch(ConstBuffer from, cudaStream_t stream = nullptr) {
    std::vector<T> values(from.bytes() / sizeof(T));
    platform.copy(std::span(values), 0, from, 0, from.bytes(), stream);
    platform.synchronize(0);
    return values;
  }

  CudaPlatform& platform = CudaPlatform::get();
};

}  // namespace wigwag::test
