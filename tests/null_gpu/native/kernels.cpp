// Kernels, from torch, Triton or cuBLAS. A launch that the card would refuse fails, and any other is only counted.
#include "null_gpu.h"

using namespace null_gpu;

namespace {
struct Configuration {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};
thread_local Configuration pushed;  // between the two halves of a <<<...>>> launch
char anything;                      // for handles that must not be null

cudaError_t launch_kernel(const Configuration &configuration) {
    auto [grid, block, shared_bytes, stream] = configuration;
    size_t threads = size_t(block.x) * block.y * block.z;
    bool fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && threads && threads <= 1024;
    if (!fits) return fail(cudaErrorInvalidConfiguration);
    if (shared_bytes > size_t(card().shared_bytes)) return fail(cudaErrorInvalidValue);
    return launch(stream);
}

struct Cublas {
    cudaStream_t stream = nullptr;
};

int launch_matmul(cudaStream_t stream) {
    constexpr int CUBLAS_STATUS_EXECUTION_FAILED = 13;
    null_gpu_counters[MATMULS] += !is_capturing(stream);
    return launch(stream) ? CUBLAS_STATUS_EXECUTION_FAILED : 0;
}
}  // namespace

extern "C" {
// The runtime, which torch's own kernels go through.

void **__cudaRegisterFatBinary(void *) { return (void **)&anything; }
cudaError_t __cudaGetKernel(void **out, const void *function) { *out = (void *)function; return cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_bytes = pushed.shared_bytes;
    *stream = pushed.stream;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *, dim3 grid, dim3 block, void **, size_t shared_bytes, cudaStream_t stream) {
    return launch_kernel({grid, block, shared_bytes, stream});
}

cudaError_t __cudaLaunchKernel(void *, dim3 grid, dim3 block, void **, size_t shared_bytes, cudaStream_t stream) {
    return launch_kernel({grid, block, shared_bytes, stream});
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *, void **) {
    return launch_kernel({config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream});
}

cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute which, int value) {
    bool too_much = which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > card().shared_bytes;
    return too_much ? fail(cudaErrorInvalidValue) : cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *out, const void *) {
    int architecture = 10 * card().major + card().minor;
    *out = {};
    out->binaryVersion = out->ptxVersion = architecture == 89 ? 86 : architecture;  // torch has no code for sm_89
    out->maxThreadsPerBlock = 1024;
    out->numRegs = 32;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out, const void *, int, size_t) {
    *out = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *, int, size_t, unsigned) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(out, nullptr, 0, 0);
}

// The driver, which kernels that are compiled at run time go through.

CUresult cuModuleLoadData(CUmodule *out, const void *) {
    null_gpu_counters[KERNEL_LOADS]++;
    *out = (CUmodule)&anything;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *out, const char *) { return cuModuleLoadData(out, nullptr); }

CUresult cuModuleGetFunction(CUfunction *out, CUmodule, const char *) {
    *out = (CUfunction)&anything;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction) {
    *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **, void **) {
    return (CUresult)launch_kernel({{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream});
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction, void **, void **) {
    dim3 grid(config->gridDimX, config->gridDimY, config->gridDimZ);
    dim3 block(config->blockDimX, config->blockDimY, config->blockDimZ);
    return (CUresult)launch_kernel({grid, block, config->sharedMemBytes, config->hStream});
}

// cuBLAS. Its functions are declared with only the leading arguments that are read.

int cublasCreate_v2(Cublas **out) { *out = new Cublas; return 0; }
int cublasLtCreate(Cublas **out) { return cublasCreate_v2(out); }
int cublasSetStream_v2(Cublas *handle, cudaStream_t stream) { handle->stream = stream; return 0; }
int cublasGemmEx(Cublas *handle) { return launch_matmul(handle->stream); }
int cublasGemmStridedBatchedEx(Cublas *handle) { return launch_matmul(handle->stream); }
int cublasSgemm_v2(Cublas *handle) { return launch_matmul(handle->stream); }
int cublasSgemmEx(Cublas *handle) { return launch_matmul(handle->stream); }
int cublasSgemmStridedBatched(Cublas *handle) { return launch_matmul(handle->stream); }

using Unread = const void *;

int cublasLtMatmulAlgoGetHeuristic(Unread, Unread, Unread, Unread, Unread, Unread, Unread, int, Unread, int *found) {
    *found = 1;
    return 0;
}

int cublasLtMatmul(Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread, Unread,
                   Unread, Unread, size_t, cudaStream_t stream) {
    return launch_matmul(stream);
}
}
