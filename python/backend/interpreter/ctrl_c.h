#pragma once

namespace wigwag::python::interpreter {

// Python handles Ctrl-C only when its main thread looks, and the waits inside torch (for a future,
// as DDP does, or for a stream) never look. After this call, a Ctrl-C that stays unhandled for half
// a second aborts the groups that such a wait may be for. Setting any handler undoes it,
// even Python's own, until the next call.
//
// Python does not tell whether a signal is still pending. So each Ctrl-C also makes `markerSignal`
// pending, a signal whose Python handler must call `noteSignalsHandled`. Needs the GIL.
void watchForCtrlC(int markerSignal);
void noteSignalsHandled() noexcept;

}  // namespace wigwag::python::interpreter
