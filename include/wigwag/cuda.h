#pragma once

// Everything that a program with GPU buffers needs. Link against wigwag::cuda. A plain C++ compiler
// will do: these headers hold no device code.

#include <wigwag/cuda/communicator.h>
#include <wigwag/cuda/descriptors.h>
#include <wigwag/cuda/device_pointer.h>
#include <wigwag/cuda/failure_domain.h>
#include <wigwag/cuda/flags.h>
#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/module.h>
#include <wigwag/cuda/p2p.h>
#include <wigwag/cuda/platform.h>
#include <wigwag/cuda/runtime.h>
#include <wigwag/wigwag.h>
