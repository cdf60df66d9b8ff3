#pragma once

#include <optional>
#include <string>

namespace wigwag::python::interpreter {

// Lets every group of this process end its calls while Python can still run their callbacks.
// If `failure` says why the process is ending, groups with calls in flight are aborted instead.
// Gives the message of an error that the program has not seen, if there is one.
//
// `endsInterpreter` is false in a child of multiprocessing, whose threads may still go on.
std::optional<std::string> prepareForExit(const std::optional<std::string>& failure,
                                          bool endsInterpreter);

}  // namespace wigwag::python::interpreter
