#pragma once

// What the manual's C++ blocks use without declaring it. See snippets.sh.

#include <wigwag/wigwag.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "algorithms/schedule/schedule_builder.h"

#ifdef WITH_CUDA
#include <wigwag/cuda.h>
#endif

using namespace std::chrono_literals;
using wigwag::detail::schedule::ScheduleBuilder;
using wigwag::detail::schedule::Team;

extern wigwag::Communicator world;
extern std::vector<float> activations, buffer, gradients, values;
extern float loss, *data, *matrix, *pointer;
extern int rank, size, steps;
extern std::size_t bytes, count, n, rows;
extern std::ptrdiff_t pitchInBytes;
void computeSomethingElse();

#ifdef WITH_CUDA
struct Candidate {
  float value;
  int index;
};
extern Candidate* candidates;
extern wigwag::CudaCommunicator gpu;
extern wigwag::CudaPlatform& platform;
extern wigwag::CudaSequence step;
extern cudaStream_t side, stream;
extern std::uint64_t *done, *failed, *ready, *stop;
extern unsigned blocks, threads;
extern std::string text;
std::shared_ptr<std::byte> allocatePinned(std::size_t bytes);
void myKernel(void* memory, std::size_t count);
#endif
