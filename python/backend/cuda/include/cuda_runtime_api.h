#pragma once

// The backend is compiled against this in place of the CUDA Toolkit's header, since a machine that
// runs torch seldom has the Toolkit. It only passes these handles between torch and the library.

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
