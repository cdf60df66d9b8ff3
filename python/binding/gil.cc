#include "python/binding/gil.h"

#include <unistd.h>

#include <csignal>

namespace wigwag::binding {

GilRelease::~GilRelease() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {  // the unwinding of pthread_exit
    for (;;) pause();
  }
}

// The functions of the module `signal` are written in Python, and calling one would run handlers.
void checkForCtrlC() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const nb::gil_scoped_acquire gil;
  const nb::handle signals = PyDict_GetItemString(PyImport_GetModuleDict(), "_signal");
  if (signals.is_valid() &&
      signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) &&
      PyOS_InterruptOccurred() != 0) {
    PyErr_SetInterrupt();  // looking has cleared it
    throw Interrupted();
  }
}

}  // namespace wigwag::binding
