#include "gloo_cuda/runtime/image_cache.h"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <utility>

namespace wigwag::detail::gpu::runtime {
namespace {

void dumpImage(const Image& image, int architecture, const std::string& directory) {
  const std::string path =
      fmt::format("{}/{:016x}.sm_{}.{}", directory, std::hash<std::string>()(image.bytes),
                  architecture, image.isPtx ? "ptx" : "cubin");
  std::ofstream file(path, std::ios::binary);
  if (!(file << image.bytes).flush()) throw ResourceError(fmt::format("cannot write {}", path));
}

}  // namespace

const Image& ImageCache::get(const CudaSource& source, int architecture) {
  MutexLock lock(mutex_);
  Entry& entry = entries_[{architecture, source.language, source.text, source.options}];
  const std::string directory = dumpDirectory_;
  lock.unlock();

  const MutexLock compiling(entry.compiling);
  if (entry.image) return *entry.image;
  Image image = compileImage(source, architecture);
  if (!directory.empty()) dumpImage(image, architecture, directory);
  return entry.image.emplace(std::move(image));
}

void ImageCache::setDumpDirectory(const std::string& directory) {
  std::error_code error;
  if (!directory.empty()) std::filesystem::create_directories(directory, error);
  if (error) {
    throw ArgumentError(fmt::format("cannot dump binaries to {}: {}", directory, error.message()));
  }
  const MutexLock lock(mutex_);
  dumpDirectory_ = directory;
}

}  // namespace wigwag::detail::gpu::runtime
