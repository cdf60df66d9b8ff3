// The library's side of wigwag/_shared.py.

#include <nanobind/ndarray.h>
#include <wigwag/shared_buffer.h>

#include <cstdint>
#include <memory>

#include "python/binding/bindings.h"

namespace wigwag::binding {

void bindSharedMemory(nb::module_& module) {
  module.def("_shared_bytes", [](std::size_t bytes) {
    auto buffer = withoutGil([&] { return std::make_unique<SharedBuffer>(bytes); });
    const nb::capsule owner(buffer.get(),
                            [](void* owned) noexcept { delete static_cast<SharedBuffer*>(owned); });
    return nb::ndarray<nb::memview, std::uint8_t>(buffer.release()->data(), {bytes}, owner);
  });
}

}  // namespace wigwag::binding
