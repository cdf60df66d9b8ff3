// Descriptors, and the calls that take them.

#include <fmt/core.h>

#include <cstddef>
#include <cstring>
#include <map>

#include "c_api/handle.h"
#include "core/mutex.h"

#if WIGWAG_HAS_CUDA
#include <wigwag/cuda/descriptors.h>
#endif

namespace c = wigwag::detail::c;

namespace {

using wigwag::ArgumentError;
using wigwag::ArrayDescriptor;

ArrayDescriptor descriptorOf(const WigwagArray* given) {
  const WigwagArray& array = c::required(given, "descriptor");
  ArrayDescriptor result{
      array.base, array.elementSize, c::typeOf(array.type), array.dimensionCount, {}};
  for (int i = 0; i < array.dimensionCount && i < kWigwagMaxDimensions; ++i) {
    result.dimensions[i] = {array.dimensions[i].extent, array.dimensions[i].stride};
  }
  return result;
}

size_t countOf(const ArrayDescriptor& array) {
  size_t count = 1;
  for (int i = 0; i < array.dimensionCount && i < kWigwagMaxDimensions; ++i) {
    count *= array.dimensions[i].extent;
  }
  return count;
}

size_t elementSizeOf(WigwagType type, size_t given) {
  const wigwag::DataType known = c::typeOf(type);
  if (type == kWigwagOpaque ? given > 0 : given == sizeOf(known)) return given;
  if (type != kWigwagOpaque && given == 0) return sizeOf(known);
  throw ArgumentError(fmt::format("an element of {} cannot have {} bytes", nameOf(known), given));
}

}  // namespace

WigwagStatus wigwagArrayDescribe(WigwagArray* array, void* base, WigwagType type,
                                 size_t elementSize, int dimensionCount, const ptrdiff_t* extents,
                                 const ptrdiff_t* strides) {
  return c::guarded([&] {
    if (dimensionCount < 0 || dimensionCount > kWigwagMaxDimensions) {
      throw ArgumentError(fmt::format("an array has 0 to 15 dimensions, not {}", dimensionCount));
    }
    WigwagArray result{base, elementSizeOf(type, elementSize), type, dimensionCount, {}};
    auto dense = static_cast<ptrdiff_t>(result.elementSize);
    for (int i = dimensionCount - 1; i >= 0; --i) {
      const ptrdiff_t extent = (&c::required(extents, "list of extents"))[i];
      if (extent < 0) {
        throw ArgumentError(fmt::format(
            "an extent is {}. If the array is of assumed size, pass a section of it.", extent));
      }
      result.dimensions[i] = {static_cast<size_t>(extent), strides != nullptr ? strides[i] : dense};
      if (__builtin_mul_overflow(dense, extent, &dense)) {
        throw ArgumentError("the array is larger than memory can be");
      }
    }
    if (base == nullptr && dense != 0) {
      throw ArgumentError("the array has no memory: it is a null pointer, or not allocated");
    }
    c::required(array, "descriptor") = result;
  });
}

WigwagStatus wigwagAllreduceArray(WigwagComm* comm, const WigwagArray* data, WigwagOp op) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    group.allreduceArray(descriptorOf(data), stream..., c::reductionOf(op));
  });
}

WigwagStatus wigwagBroadcastArray(WigwagComm* comm, const WigwagArray* data, int root) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    group.broadcastArray(descriptorOf(data), root, stream...);
  });
}

WigwagStatus wigwagSendArray(WigwagComm* comm, const WigwagArray* data, int destination,
                             int64_t tag) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    group.sendArray(descriptorOf(data), destination, c::tagOrStream(tag, stream...));
  });
}

WigwagStatus wigwagReceiveArray(WigwagComm* comm, const WigwagArray* data, int source, int64_t tag,
                                WigwagReceived* received) {
  return c::withCommunicator(comm, [&](auto& group, auto... stream) {
    const ArrayDescriptor array = descriptorOf(data);
    const auto last = c::tagOrStream(tag, stream...);
    c::reportReceive([&] { return group.receiveArray(array, source, last); },
                     {source, countOf(array)}, received);
  });
}

#if WIGWAG_HAS_CUDA

namespace {

// wigwagArraySync copies the C struct as the C++ one, byte for byte.
static_assert(sizeof(WigwagArray) == sizeof(ArrayDescriptor) &&
              alignof(WigwagArray) == alignof(ArrayDescriptor));

struct ManagedArrays {
  // Never destroyed: CUDA may be gone by then.
  static ManagedArrays& get() {
    static auto* const all = new ManagedArrays;
    return *all;
  }

  wigwag::detail::Mutex mutex;
  std::map<const void*, wigwag::CudaManagedBuffer> owners WIGWAG_GUARDED_BY(mutex);
};

}  // namespace

WigwagStatus wigwagArrayAllocateManaged(WigwagArray** result) {
  return c::guarded([&] {
    c::required(result, "result") = nullptr;
    wigwag::CudaManagedBuffer memory(sizeof(WigwagArray));
    auto* const array = new (memory.data()) WigwagArray{};
    ManagedArrays& all = ManagedArrays::get();
    const wigwag::detail::MutexLock lock(all.mutex);
    all.owners.emplace(array, std::move(memory));
    *result = array;
  });
}

WigwagStatus wigwagArrayFreeManaged(WigwagArray* array) {
  return c::guarded([&] {
    ManagedArrays& all = ManagedArrays::get();
    wigwag::detail::MutexLock lock(all.mutex);
    const auto owner = all.owners.extract(array);
    lock.unlock();
    if (array == nullptr || owner) return;
    throw ArgumentError("the descriptor is not from wigwagArrayAllocateManaged, or has been freed");
  });
}

WigwagStatus wigwagArraySync(WigwagArray* deviceCopy, const WigwagArray* host,
                             WigwagStream stream) {
  return c::guarded([&] {
    ArrayDescriptor value;
    std::memcpy(&value, &c::required(host, "descriptor"), sizeof value);
    wigwag::syncDescriptor(reinterpret_cast<ArrayDescriptor*>(deviceCopy), value, stream);
  });
}

#else

WigwagStatus wigwagArrayAllocateManaged(WigwagArray** result) {
  return c::guarded([&] {
    c::required(result, "result") = nullptr;
    throw c::NoCudaError();
  });
}

WigwagStatus wigwagArrayFreeManaged(WigwagArray* array) {
  return c::guarded([&] {
    if (array != nullptr) throw c::NoCudaError();
  });
}

WigwagStatus wigwagArraySync(WigwagArray* /*deviceCopy*/, const WigwagArray* /*host*/,
                             WigwagStream /*stream*/) {
  return c::guarded([] { throw c::NoCudaError(); });
}

#endif
