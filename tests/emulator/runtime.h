/* What the stand-in for cuBLAS needs of the runtime. */
#pragma once

#include <cuda_runtime.h>

namespace emulator
{

/* Queues work on the stream, or records it if the stream is being captured. */
cudaError_t enqueue(cudaStream_t stream, Action work);
/* Whether one allocation on the stream's device holds all these bytes. */
bool device_holds(cudaStream_t stream, const void *address, size_t bytes);

} // namespace emulator
