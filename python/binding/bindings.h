#pragma once

// `wigwag._core`: the library for Python programs that have arrays and no torch. It uses only the
// public API. wigwag/_core.pyi has its types and its documentation.
//
// `Array` borrows the memory of a Python object. `Operands` are the arrays of one call, and a
// `PendingCall` keeps those of an asynchronous call until it is done. `OpenCommunicator` owns a
// communicator and its pending calls. All of them are made, used and destroyed with the GIL.

#include "python/binding/open_communicator.h"

namespace wigwag::binding {

void registerErrors();
void bindLog(nb::module_& module);
void bindSharedMemory(nb::module_& module);
void bindStores(nb::module_& module);
void bindStatus(nb::module_& module);
void bindRequests(nb::module_& module);
void bindReductions(nb::module_& module);
void bindExit(nb::module_& module);
void bindRegistration(nb::module_& module);
void bindCommunicator(nb::class_<CommunicatorHandle>& type);
void bindCalls(nb::class_<CommunicatorHandle>& type);

}  // namespace wigwag::binding
