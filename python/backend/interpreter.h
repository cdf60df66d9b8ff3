#pragma once

#include <functional>

namespace wigwag::python {

// Runs Python's signal handlers and throws what they raise, such as KeyboardInterrupt. Does nothing
// off the main thread, which alone may run them.
void checkSignals();

// Runs `action` with the GIL released, whether or not the caller holds it.
void withoutGil(const std::function<void()>& action);

}  // namespace wigwag::python
