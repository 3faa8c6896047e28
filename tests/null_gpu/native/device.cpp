// The cards, and what they say about themselves.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "null_gpu.h"

std::atomic<long> null_gpu_counters[COUNTERS];

namespace null_gpu {
namespace {
const Card CARDS[] = {
    {"t4", "Tesla T4", 7, 5, 40, 1024, 65536, 15095},
    {"a100", "NVIDIA A100-SXM4-80GB", 8, 0, 108, 2048, 166912, 81155},
    {"3090", "NVIDIA GeForce RTX 3090", 8, 6, 82, 1536, 101376, 24135},
    {"4090", "NVIDIA GeForce RTX 4090", 8, 9, 128, 1536, 101376, 24090},
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 2048, 232448, 81090},
    {"b200", "NVIDIA B200", 10, 0, 148, 2048, 232448, 182632},
    {"5090", "NVIDIA GeForce RTX 5090", 12, 0, 170, 1536, 101376, 32110},
};
thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<int> contexts;  // a bit for each device that has one

const Card &find_card() {
    const char *key = getenv("NULL_GPU_CARD");
    for (const Card &candidate : CARDS)
        if (key && !strcmp(key, candidate.key)) return candidate;
    fprintf(stderr, "null GPU: %s is no card. Only a rank of NullGpus may use CUDA.\n", key ? key : "(unset)");
    abort();
}

int driver_version() { return setting("NULL_GPU_DRIVER", CUDART_VERSION); }

int attribute(cudaDeviceAttr which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return card().major;
        case cudaDevAttrComputeCapabilityMinor: return card().minor;
        case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads_per_multiprocessor;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_bytes;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_bytes + 1024;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxRegistersPerBlock: return 65536;
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrClockRate:
        case cudaDevAttrMemoryClockRate: return 2000000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        default: return 0;
    }
}
}  // namespace

// The settings are read at first use, since a rank is forked from a process that has loaded the library.
const Card &card() {
    static const Card &found = find_card();
    return found;
}

bool has_values() {
    static const bool values = setting("NULL_GPU_VALUES", 0);
    return values;
}

long setting(const char *variable, long otherwise) {
    const char *text = getenv(variable);
    return text ? atol(text) : otherwise;
}

int current_device() { return current; }
cudaError_t fail(cudaError_t error) { return last_error = error; }
}  // namespace null_gpu

using namespace null_gpu;

extern "C" {
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaDriverGetVersion(int *out) { *out = driver_version(); return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *out) { *out = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaGetDevice(int *out) { *out = current; return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int *out, cudaDeviceAttr which, int) { *out = attribute(which); return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *out, int, int) { *out = 0; return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *out) {
    bool too_old = driver_version() / 1000 < CUDART_VERSION / 1000;
    *out = too_old ? 0 : setting("NULL_GPU_COUNT", 8);
    return too_old ? fail(cudaErrorInsufficientDriver) : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= setting("NULL_GPU_COUNT", 8)) return fail(cudaErrorInvalidDevice);
    current = device;
    contexts |= 1 << device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *out, int device) {
    *out = {};
    strcpy(out->name, card().name);
    out->uuid.bytes[15] = 1 + device;
    out->pciBusID = device;
    out->major = card().major;
    out->minor = card().minor;
    out->multiProcessorCount = card().multiprocessors;
    out->totalGlobalMem = card().mib << 20;
    out->l2CacheSize = 50 << 20;
    out->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    out->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    out->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    out->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    out->warpSize = attribute(cudaDevAttrWarpSize);
    out->regsPerBlock = out->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
    out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = attribute(cudaDevAttrMaxThreadsPerBlock);
    out->maxThreadsDim[2] = 64;
    out->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
    out->maxGridSize[1] = out->maxGridSize[2] = attribute(cudaDevAttrMaxGridDimY);
    out->maxThreadsPerMultiProcessor = card().threads_per_multiprocessor;
    out->maxBlocksPerMultiProcessor = 16;
    out->unifiedAddressing = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (!*out) *out = (void *)+[] { return CUDA_SUCCESS; };
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuDriverGetVersion(int *out) { *out = driver_version(); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *out, int index) { *out = index; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *out) { *out = (CUcontext)&contexts; return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *out) { *out = current; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **out) { *out = "refused by the null GPU"; return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice) {
    *out = attribute((cudaDeviceAttr)which);  // the two enums have the same numbers
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    *active = contexts >> device & 1;
    return CUDA_SUCCESS;
}
}
