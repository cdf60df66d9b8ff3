#pragma once

// Everything that a program with host buffers needs. It pulls in no CUDA or MPI header.

#include <wigwag/array.h>
#include <wigwag/buffer.h>
#include <wigwag/call_label.h>
#include <wigwag/collective_op.h>
#include <wigwag/communicator.h>
#include <wigwag/error.h>
#include <wigwag/log.h>
#include <wigwag/options.h>
#include <wigwag/reduction.h>
#include <wigwag/request.h>
#include <wigwag/shared_buffer.h>
#include <wigwag/status.h>
#include <wigwag/store.h>
#include <wigwag/types.h>
#include <wigwag/version.h>
