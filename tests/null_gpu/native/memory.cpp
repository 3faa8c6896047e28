// Device memory and pinned memory. Both are mappings whose pages take no room until they are written.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "null_gpu.h"

namespace null_gpu {
namespace {
// Without values, a larger copy is skipped, so that a model of any size touches no pages. It is also the most that
// CUDA uploads from pageable memory without waiting.
constexpr size_t SMALL_COPY = 64 << 10;

struct Block {
    size_t size;
    cudaMemoryType type;
};
// Never destroyed, since torch frees memory while the process exits.
auto &blocks = *new std::map<const char *, Block>;
auto &mutex = *new std::mutex;
size_t used = 0;
thread_local bool muted = false;

size_t capacity() { return (card().mib - setting("NULL_GPU_CONTEXT_MIB", 0)) << 20; }

cudaError_t allocate(void **out, size_t size, cudaMemoryType type) {
    if (cudaError_t error = check_unsafe_call()) return error;
    std::lock_guard hold(mutex);
    bool on_device = type == cudaMemoryTypeDevice;
    if (on_device && used + size > capacity()) return fail(cudaErrorMemoryAllocation);
    size = std::max<size_t>(size, 1);
    *out = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*out == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    blocks[(char *)*out] = {size, type};
    if (on_device) {
        used += size;
        null_gpu_counters[MALLOCS]++;
        null_gpu_counters[DEVICES] |= 1 << current_device();
    }
    return cudaSuccess;
}

bool is_skipped(const void *target, size_t size) {
    return has_values() ? muted && memory_type(target) == cudaMemoryTypeDevice : size > SMALL_COPY;
}

// A graph may be replayed after its memory has gone back to the driver.
Work checked(const void *address, Work work) {
    if (memory_type(address) == cudaMemoryTypeUnregistered) return work;
    return [=] { return memory_type(address) == cudaMemoryTypeUnregistered ? fail(cudaErrorIllegalAddress) : work(); };
}
}  // namespace

cudaMemoryType memory_type(const void *address) {
    std::lock_guard hold(mutex);
    auto found = blocks.upper_bound((const char *)address);
    if (found == blocks.begin()) return cudaMemoryTypeUnregistered;
    auto &[start, block] = *--found;
    return (const char *)address < start + block.size ? block.type : cudaMemoryTypeUnregistered;
}
}  // namespace null_gpu

using namespace null_gpu;

extern "C" {
// While values.py runs an op for its checks alone, the op's copies must not disturb the inputs.
void null_gpu_mute(int on) { muted = on; }
int null_gpu_is_muted() { return muted; }
int null_gpu_is_mapped(const void *address) { return memory_type(address) != cudaMemoryTypeUnregistered; }

cudaError_t cudaMalloc(void **out, size_t size) { return allocate(out, size, cudaMemoryTypeDevice); }
cudaError_t cudaMallocHost(void **out, size_t size) { return allocate(out, size, cudaMemoryTypeHost); }
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned) { return cudaMallocHost(out, size); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaFree(void *address) {
    if (cudaError_t error = check_unsafe_call()) return error;
    if (cudaError_t error = complete_device()) return error;
    std::lock_guard hold(mutex);
    auto freed = blocks.extract((char *)address);
    if (!freed) return cudaSuccess;
    munmap(address, freed.mapped().size);
    if (freed.mapped().type == cudaMemoryTypeDevice) {
        used -= freed.mapped().size;
        null_gpu_counters[FREES]++;
    }
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = capacity() - used;
    *total = card().mib << 20;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *out, const void *address) {
    *out = {};
    out->type = memory_type(address);
    out->device = current_device();
    out->devicePointer = out->hostPointer = (void *)address;
    return cudaSuccess;
}

// Triton asks this of each argument, and so refuses a host tensor.
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute, CUdeviceptr address) {
    *(CUdeviceptr *)out = address;
    return null_gpu_is_mapped((void *)address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    Work copy = [=] { memmove(target, source, size); return cudaSuccess; };
    cudaError_t error = launch(stream, is_skipped(target, size) ? nullptr : checked(target, checked(source, copy)));
    bool blocks_host = !null_gpu_is_mapped(target) || (!null_gpu_is_mapped(source) && size > SMALL_COPY);
    return error || !blocks_host || is_capturing(stream) ? error : wait_for_copy(stream);
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(target, source, size, kind, nullptr);
    return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
    Work fill = [=] { memset(target, value, size); return cudaSuccess; };
    return launch(stream, is_skipped(target, size) ? nullptr : checked(target, fill));
}
}
