#pragma once

#include <exception>
#include <string>

// How the failure of a CUDA call, which only enqueues its work, becomes a Python exception.
//
// All CUDA calls of the process are in one CudaFailureDomain, which counts a failure before the
// stream runs on. Whatever brings GPU data to the host asks the domain afterwards, and whatever
// overwrites weights waits and asks first (cuda_gates.cc, wigwag/_gates.py). So no thread sees a
// failed call's output before the exception. One exception stands for all calls made before it.
//
// In a build without CUDA these do nothing.
namespace wigwag::python::cuda {

// Throws the error of a failed CUDA call, unless this thread has been told of it. Never calls CUDA.
void throwCudaFailure();

// The same, after waiting until no call is running, or the current stream is idle.
void awaitCudaCalls();

// Set while this thread updates weights in code that may make calls of its own, as an optimizer's
// step does. Its calls then write their outputs only if they have succeeded, and whatever orders
// its stream behind a call is a gate.
inline thread_local bool isUpdatingWeights = false;

// That gate. It waits for the whole stream: a failure that came between a call's end and the
// writing of its outputs has left them as they were.
void awaitCudaCallsIfUpdating();

// The error of a failed CUDA call, if no thread that could act on it has been told. Otherwise null.
std::exception_ptr unseenCudaFailure();

// An error with this cause is being raised on this thread. If that is why CUDA calls have failed,
// or are about to, the thread has been told.
void noteRaisedForCuda(const std::string& cause);

// Takes that back, if the error with this message has then been caught by torch.
void noteEscapedForCuda(const std::string& message);

// No thread needs to be told of the calls so far: the program has left their groups behind.
void ignoreCudaFailures();

// Likewise, but only for failures that the program knows of.
void forgetSeenCudaFailures();

// Makes torch's operators raise the error of a failed CUDA call: those that bring values from the
// GPU to the host, and those that update a BatchNorm's statistics. Also adds to `wigwag._C` what
// wigwag/_captures.py needs. Does nothing the second time.
void gateOperators();

}  // namespace wigwag::python::cuda
