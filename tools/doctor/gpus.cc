// Asks the driver itself, so that the answer is the same whether or not Wigwag was built with CUDA.

#include <fmt/core.h>

#include <array>
#include <stdexcept>

#include "core/os/dynamic_library.h"
#include "tools/doctor/survey.h"

namespace wigwag::doctor {
namespace {

// From the driver's CUdevice_attribute, whose values never change.
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

using detail::os::DynamicLibrary;

// The functions of the driver and of NCCL return 0 for success.
template <class... Args>
int call(const DynamicLibrary& library, const char* name, Args... args) {
  const auto function = library.find<int(Args...)>(name);
  if (function == nullptr) throw std::runtime_error(fmt::format("{} is missing", name));
  return function(args...);
}

template <class... Args>
void ask(const DynamicLibrary& driver, const char* function, Args... args) {
  const int result = call(driver, function, args...);
  if (result == 0) return;
  const char* reason = nullptr;
  call(driver, "cuGetErrorString", result, &reason);
  throw std::runtime_error(fmt::format("none usable: {} says \"{}\" ({})", function,
                                       reason != nullptr ? reason : "unknown error", result));
}

std::string describeDevice(const DynamicLibrary& driver, int index) {
  int device = 0;
  std::array<char, 256> name{};
  std::size_t bytes = 0;
  int major = 0;
  int minor = 0;
  ask(driver, "cuDeviceGet", &device, index);
  ask(driver, "cuDeviceGetName", name.data(), static_cast<int>(name.size()), device);
  ask(driver, "cuDeviceTotalMem_v2", &bytes, device);
  ask(driver, "cuDeviceGetAttribute", &major, kCapabilityMajor, device);
  ask(driver, "cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
  return fmt::format("{}: {}, {} GiB, compute capability {}.{}", index, name.data(), bytes >> 30,
                     major, minor);
}

std::string describeNccl() {
  const DynamicLibrary nccl({"libnccl.so.2"});
  int version = 0;
  if (!nccl.isLoaded() || call(nccl, "ncclGetVersion", &version) != 0)
    return "no NCCL (libnccl.so.2)";
  return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace

std::vector<std::string> describeGpus() {
  const DynamicLibrary driver({"libcuda.so.1"});
  if (!driver.isLoaded()) return {"none: there is no NVIDIA driver (libcuda.so.1)"};
  int version = 0;
  int count = 0;
  ask(driver, "cuInit", 0U);
  ask(driver, "cuDriverGetVersion", &version);
  ask(driver, "cuDeviceGetCount", &count);

  std::vector<std::string> lines;
  for (int index = 0; index < count; ++index) lines.push_back(describeDevice(driver, index));
  lines.push_back(fmt::format("driver for CUDA {}.{}; {}; Wigwag was built {} CUDA", version / 1000,
                              version % 1000 / 10, describeNccl(),
                              WIGWAG_HAS_CUDA ? "with" : "without"));
  return lines;
}

}  // namespace wigwag::doctor
