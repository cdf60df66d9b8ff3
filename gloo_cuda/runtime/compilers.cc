#include "gloo_cuda/runtime/compilers.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <vector>

#include "core/os/dynamic_library.h"

namespace wigwag::detail::gpu::runtime {
namespace {

// Those of `names` that exist in a CUDA Toolkit: the user's, or the one that built this library.
std::vector<std::string> inToolkits(std::initializer_list<std::string> names) {
  std::vector<std::string> paths;
  const char* const roots[] = {std::getenv("CUDA_HOME"), WIGWAG_TOOLKIT_ROOT, "/usr/local/cuda"};
  for (const char* root : roots) {
    for (const std::string& name : names) {
      std::error_code ignored;
      if (root == nullptr) continue;
      const std::string path = std::filesystem::path(root) / name;
      if (std::filesystem::exists(path, ignored)) paths.push_back(path);
    }
  }
  return paths;
}

// Where the loader looks by itself, and then in the toolkits.
std::vector<std::string> placesOf(const std::string& file) {
  std::vector<std::string> paths =
      inToolkits({"lib64/" + file, "lib/" + file, "nvvm/lib64/" + file});
  paths.insert(paths.begin(), file);
  return paths;
}

// Both compilers have a C interface in which 0 means success. Calling it by name needs no header.
class CompilerLibrary {
 public:
  explicit CompilerLibrary(const std::string& file) : file_(file), library_(placesOf(file)) {
    if (library_.isLoaded()) return;
    throw CudaError(fmt::format(
        "cannot compile: {} was not found. Install the CUDA Toolkit, and set CUDA_HOME to it.",
        file));
  }

  template <class... Arguments>
  int attempt(const char* name, Arguments... arguments) const {
    auto* const function = library_.find<int(Arguments...)>(name);
    if (function == nullptr) throw CudaError(fmt::format("{} has no {}", file_, name));
    return function(arguments...);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = attempt(name, arguments...); status != 0) {
      throw CudaError(fmt::format("cannot compile: {} failed with error {}", name, status));
    }
  }

  // What the functions `getter`Size and `getter` give together.
  std::string fetch(const std::string& getter, void* program) const {
    std::size_t size = 0;
    call((getter + "Size").c_str(), program, &size);
    std::string bytes(size, '\0');
    if (size > 0) call(getter.c_str(), program, bytes.data());
    return bytes;
  }

  std::string fetchText(const std::string& getter, void* program) const {
    std::string text = fetch(getter, program);
    text.erase(text.find_last_not_of('\0') + 1);
    return text;
  }

  // Destroys `program` at the end of the scope.
  std::shared_ptr<void> owner(const char* destroy, void* program) const {
    return {program, [this, destroy](void* owned) { attempt(destroy, &owned); }};
  }

  // `own` options come first, so that the user's win.
  void build(const std::string& prefix, void* program, std::vector<std::string> own,
             const CudaSource& source) const {
    own.insert(own.end(), source.options.begin(), source.options.end());
    std::vector<const char*> options;
    options.reserve(own.size());
    for (const std::string& option : own) options.push_back(option.c_str());
    const int status = attempt((prefix + "CompileProgram").c_str(), program,
                               static_cast<int>(options.size()), options.data());
    if (status == 0) return;
    throw CudaCompileError(fmt::format("{} refused the source, with error {}:\n{}", file_, status,
                                       fetchText(prefix + "GetProgramLog", program)));
  }

 private:
  std::string file_;
  os::DynamicLibrary library_;
};

// A GPU that is newer than NVRTC gets PTX, which its driver compiles.
Image compileCuda(const CudaSource& source, int architecture) {
  static const CompilerLibrary nvrtc(fmt::format("libnvrtc.so.{}", CUDART_VERSION / 1000));
  int count = 0;
  nvrtc.call("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> known(count);
  nvrtc.call("nvrtcGetSupportedArchs", known.data());
  std::erase_if(known, [&](int other) { return other > architecture; });
  if (known.empty()) throw CudaError(fmt::format("NVRTC cannot compile for sm_{}", architecture));
  const int target = std::ranges::max(known);
  const bool isPtx = target != architecture;

  std::vector<std::string> options = {fmt::format("-arch={}_{}", isPtx ? "compute" : "sm", target)};
  const auto choosesStandard = [](const std::string& option) {
    return option.starts_with("-std") || option.starts_with("--std");
  };
  if (std::ranges::none_of(source.options, choosesStandard)) options.emplace_back("-std=c++20");
  for (const std::string& path : inToolkits({"include", "include/cccl"})) {
    options.push_back("-I" + path);
  }

  void* program = nullptr;
  nvrtc.call("nvrtcCreateProgram", &program, source.text.c_str(), "source.cu", 0, nullptr, nullptr);
  const auto owner = nvrtc.owner("nvrtcDestroyProgram", program);
  nvrtc.build("nvrtc", program, options, source);
  return {isPtx ? nvrtc.fetchText("nvrtcGetPTX", program) : nvrtc.fetch("nvrtcGetCUBIN", program),
          isPtx};
}

// The mathematical functions, such as __nv_expf. Empty if they are not installed.
std::string libdevice() {
  const std::vector<std::string> paths = inToolkits({"nvvm/libdevice/libdevice.10.bc"});
  if (paths.empty()) return {};
  std::ifstream file(paths.front(), std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Later architectures take another dialect of the IR, and their drivers compile this one's PTX.
constexpr int kNewestNvvmTarget = 90;

Image compileNvvmIr(const CudaSource& source, int architecture) {
  static const CompilerLibrary nvvm("libnvvm.so.4");
  static const std::string mathematics = libdevice();
  void* program = nullptr;
  nvvm.call("nvvmCreateProgram", &program);
  const auto owner = nvvm.owner("nvvmDestroyProgram", program);
  nvvm.call("nvvmAddModuleToProgram", program, source.text.data(), source.text.size(), "source.ll");
  if (!mathematics.empty()) {
    nvvm.call("nvvmLazyAddModuleToProgram", program, mathematics.data(), mathematics.size(),
              "libdevice");
  }
  nvvm.build("nvvm", program,
             {fmt::format("-arch=compute_{}", std::min(architecture, kNewestNvvmTarget))}, source);
  return {nvvm.fetchText("nvvmGetCompiledResult", program)};
}

}  // namespace

Image compileImage(const CudaSource& source, int architecture) {
  if (source.text.empty()) throw ArgumentError("compile: the source is empty");
  switch (source.language) {
    case CudaLanguage::kCuda:
      return compileCuda(source, architecture);
    case CudaLanguage::kNvvmIr:
      return compileNvvmIr(source, architecture);
    case CudaLanguage::kPtx:
      if (!source.options.empty()) throw ArgumentError("compile: PTX takes no options");
      return {source.text};
  }
  throw ArgumentError("compile: the language is not a CudaLanguage");
}

}  // namespace wigwag::detail::gpu::runtime
