#pragma once

#include <wigwag/store.h>

#include <memory>
#include <utility>

#include "python/binding/gil.h"

namespace wigwag::binding {

// `wigwag.Store`. The library shares the store itself and never this Python object, so its threads
// can drop it without the GIL.
class StoreHandle {
 public:
  explicit StoreHandle(std::shared_ptr<Store> store) : store_(std::move(store)) {}
  StoreHandle(const StoreHandle&) = delete;
  StoreHandle& operator=(const StoreHandle&) = delete;

  // A server waits for the clients that are still reading.
  ~StoreHandle() {
    withoutGil([this] { store_.reset(); });
  }

  const std::shared_ptr<Store>& store() const { return store_; }

 private:
  std::shared_ptr<Store> store_;
};

}  // namespace wigwag::binding
