#pragma once

// One kernel in each language: `fill(float* out, float value)` sets out[t] = t + value.

#include <wigwag/cuda/module.h>

namespace wigwag::test {

inline CudaSource cudaFill() {
  return {R"(
#include <cuda_fp16.h>
extern "C" { __device__ int calls = 0; }
extern "C" __global__ void fill(float* out, float value) {
  out[threadIdx.x] = __half2float(__float2half(threadIdx.x * STEP)) + value;
  if (threadIdx.x == 0) ++calls;
})",
          CudaLanguage::kCuda,
          {"-DSTEP=1"}};
}

inline CudaSource nvvmFill() {
  return {R"(
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare float @__nv_fabsf(float)
define void @fill(float* %out, float %value) {
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %own = sitofp i32 %t to float
  %same = call float @__nv_fabsf(float %own)
  %sum = fadd float %same, %value
  %at = getelementptr float, float* %out, i32 %t
  store float %sum, float* %at
  ret void
}
!nvvm.annotations = !{!0}
!0 = !{void (float*, float)* @fill, !"kernel", i32 1}
!nvvmir.version = !{!1}
!1 = !{i32 2, i32 0}
)",
          CudaLanguage::kNvvmIr};
}

inline CudaSource ptxFill() {
  return {R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry fill(.param .u64 out, .param .f32 value) {
  .reg .u32 t; .reg .u64 at; .reg .f32 own, sum;
  ld.param.u64 at, [out];
  ld.param.f32 sum, [value];
  mov.u32 t, %tid.x;
  cvt.rn.f32.u32 own, t;
  add.f32 sum, sum, own;
  mad.wide.u32 at, t, 4, at;
  st.f32 [at], sum;
  ret;
})",
          CudaLanguage::kPtx};
}

}  // namespace wigwag::test
