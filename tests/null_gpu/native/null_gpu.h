// A GPU that computes nothing. The library answers for CUDA's runtime and driver, cuBLAS and NCCL, so that torch's CUDA
// build runs all of its own host code. Device memory is host memory. Kernels are counted, held to the card's limits,
// and skipped. Every function that these files do not define reports success (see library.py).
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <utility>

// In the order of the fields of Counts, in counts.py.
enum Counter {
    LAUNCHES, MATMULS, SYNCS, MALLOCS, FREES, DEVICES, EVENT_SYNCS, KERNEL_LOADS, REPLAYS, CAPTURES, COUNTERS
};
extern "C" std::atomic<long> null_gpu_counters[COUNTERS];

namespace null_gpu {

// device.cpp
struct Card {
    const char *key, *name;
    int major, minor, multiprocessors, threads_per_multiprocessor;
    int shared_bytes;  // the most that a thread block may ask for
    size_t mib;        // about what torch reports as total_memory
};
const Card &card();
long setting(const char *variable, long otherwise);
bool has_values();
int current_device();
cudaError_t fail(cudaError_t error);  // also keeps it for cudaGetLastError

// memory.cpp
cudaMemoryType memory_type(const void *address);

// streams.cpp
using Work = std::function<cudaError_t()>;
// Runs the work now, or adds it to the graph that the stream is capturing.
cudaError_t submit(cudaStream_t stream, Work work);
// The same, for what counts as a launch. It first completes what the stream has deferred.
cudaError_t launch(cudaStream_t stream, Work work = nullptr);
// Holds the work back until something waits for the stream, as the end of a collective is held back on a card.
void defer(cudaStream_t stream, Work work);
cudaError_t complete_stream(cudaStream_t stream);
cudaError_t complete_device();
cudaError_t wait_for_copy(cudaStream_t stream);  // counts as a sync
bool is_capturing(cudaStream_t stream);
// Fails, and spoils the capture, if a capture forbids this thread the calls that may wait for the device.
cudaError_t check_unsafe_call();

}  // namespace null_gpu
