// Streams, events and graphs, under the rules of stream capture in CUDA's programming guide. Work runs when it is
// launched, unless it is captured or deferred.
#include <pthread.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "null_gpu.h"

using Clock = std::chrono::steady_clock;
// For each stream of a capture, how many of its nodes come before some point. It shows work that is never joined.
using Frontier = std::map<cudaStream_t, size_t>;

struct CUgraph_st {
    std::vector<null_gpu::Work> nodes;
};

struct Capture {
    unsigned long long id;
    cudaStream_t origin;
    cudaStreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    cudaGraph_t graph = new CUgraph_st;
    bool invalidated = false, ended = false;
};

struct CUstream_st {
    std::shared_ptr<Capture> capture;
    Frontier frontier;
    std::deque<null_gpu::Work> deferred;
    size_t completed = 0;  // how much deferred work has left that queue
    bool idle = false;     // whether its last work was a copy that blocked the host
};

struct CUevent_st {
    cudaStream_t stream = nullptr;  // null until it is recorded
    size_t deferred = 0;            // how much of that stream's deferred work comes before it
    Clock::time_point time;
    std::shared_ptr<Capture> capture;
    Frontier frontier;
};

namespace null_gpu {
namespace {
// Never destroyed, since torch uses streams while the process exits.
auto &mutex = *new std::recursive_mutex;
auto &streams = *new std::vector<cudaStream_t>{new CUstream_st};  // the first is the default stream
auto &captures = *new std::vector<std::shared_ptr<Capture>>;      // those under way
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local bool replaying = false;

cudaStream_t resolve(cudaStream_t stream) { return stream > cudaStreamPerThread ? stream : streams[0]; }

cudaError_t invalidate(Capture &capture, cudaError_t error) {
    capture.invalidated = true;
    return fail(error);
}

cudaError_t complete(cudaStream_t stream, size_t count = SIZE_MAX) {
    std::lock_guard hold(mutex);
    while (stream->completed < count && !stream->deferred.empty()) {
        Work work = std::move(stream->deferred.front());
        stream->deferred.pop_front();
        stream->completed++;
        if (cudaError_t error = work()) return fail(error);
    }
    return cudaSuccess;
}

cudaError_t check_host_may_ask(cudaStream_t stream) {
    return stream->capture ? invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported) : check_unsafe_call();
}

cudaError_t check_host_may_ask(cudaEvent_t event) {
    return event->capture ? invalidate(*event->capture, cudaErrorCapturedEvent) : check_unsafe_call();
}

// ProcessGroupNCCL polls its work from this thread, which must not finish what the program forgot to wait for.
bool is_nccl_watchdog() {
    char name[16];
    return !pthread_getname_np(pthread_self(), name, sizeof name) && !strcmp(name, "pt_nccl_watchdg");
}
}  // namespace

bool is_capturing(cudaStream_t stream) {
    std::lock_guard hold(mutex);
    return bool(resolve(stream)->capture);
}

cudaError_t check_unsafe_call() {
    std::lock_guard hold(mutex);
    if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
    for (auto &capture : captures) {
        bool own = capture->thread == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
        bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
        if (own || global) return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
    }
    return cudaSuccess;
}

cudaError_t submit(cudaStream_t stream, Work work) {
    std::unique_lock hold(mutex);
    stream = resolve(stream);
    if (!stream->capture) {
        stream->idle = false;
        hold.unlock();  // the work may wait for another rank, or for Python's lock
        return work ? work() : cudaSuccess;
    }
    if (stream->capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    stream->capture->graph->nodes.push_back(work);
    stream->frontier[stream]++;
    return cudaSuccess;
}

cudaError_t launch(cudaStream_t stream, Work work) {
    null_gpu_counters[LAUNCHES] += !is_capturing(stream);
    null_gpu_counters[DEVICES] |= 1 << current_device();
    cudaError_t error = complete_stream(stream);
    return error ? error : submit(stream, work);
}

void defer(cudaStream_t stream, Work work) {
    if (replaying) {  // a graph's nodes run one after the other
        work();
        return;
    }
    std::lock_guard hold(mutex);
    resolve(stream)->deferred.push_back(work);
}

cudaError_t complete_stream(cudaStream_t stream) {
    std::lock_guard hold(mutex);
    return complete(resolve(stream));
}

cudaError_t wait_for_copy(cudaStream_t stream) {
    std::lock_guard hold(mutex);
    cudaError_t error = cudaStreamSynchronize(stream);
    resolve(stream)->idle = true;
    return error;
}

cudaError_t complete_device() {
    std::lock_guard hold(mutex);
    for (cudaStream_t stream : streams)
        if (cudaError_t error = complete(stream)) return error;
    return cudaSuccess;
}
}  // namespace null_gpu

using namespace null_gpu;

extern "C" {
// For values.py, which computes in Python.
cudaError_t null_gpu_complete(cudaStream_t stream) { return complete_stream(stream); }
cudaError_t null_gpu_launch(cudaStream_t stream) { return launch(stream); }
cudaError_t null_gpu_submit(cudaStream_t stream, cudaError_t (*work)()) { return submit(stream, work); }
int null_gpu_is_capturing(cudaStream_t stream) { return is_capturing(stream); }

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned, int) {
    std::lock_guard hold(mutex);
    *out = streams.emplace_back(new CUstream_st);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned) { return cudaStreamCreateWithPriority(out, 0, 0); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    std::lock_guard hold(mutex);
    cudaError_t error = check_host_may_ask(resolve(stream));
    return error ? error : complete_stream(stream);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    std::lock_guard hold(mutex);
    // torch follows a copy that has blocked with a sync, and the host waits only once.
    null_gpu_counters[SYNCS] += !std::exchange(resolve(stream)->idle, false);
    return cudaStreamQuery(stream);
}

cudaError_t cudaDeviceSynchronize() {
    std::lock_guard hold(mutex);
    null_gpu_counters[SYNCS]++;
    return captures.empty() ? complete_device() : invalidate(*captures[0], cudaErrorStreamCaptureUnsupported);
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned) { *out = new CUevent_st; return cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { delete event; return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    std::lock_guard hold(mutex);
    stream = resolve(stream);
    *event = {stream, stream->completed + stream->deferred.size(), Clock::now(), stream->capture, stream->frontier};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    cudaEventRecord(event, stream);
    if (flags & cudaEventRecordExternal) event->capture = nullptr;
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    std::lock_guard hold(mutex);
    if (cudaError_t error = check_host_may_ask(event)) return error;
    if (!event->stream || event->stream->completed >= event->deferred) return cudaSuccess;
    return is_nccl_watchdog() ? cudaErrorNotReady : complete(event->stream, event->deferred);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    null_gpu_counters[SYNCS]++;
    null_gpu_counters[EVENT_SYNCS]++;
    return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float *out, cudaEvent_t start, cudaEvent_t end) {
    *out = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return cudaSuccess;
}

// Waiting for a captured event draws a stream into the capture. A capture may depend on nothing outside itself.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    std::lock_guard hold(mutex);
    stream = resolve(stream);
    if (!event->stream) return cudaSuccess;
    if (stream->capture && stream->capture != event->capture && !(flags & cudaEventWaitExternal))
        return invalidate(*stream->capture, cudaErrorStreamCaptureIsolation);
    if (!event->capture) return complete(event->stream, event->deferred);
    if (event->capture->ended) return fail(cudaErrorInvalidValue);
    if (stream == streams[0]) return invalidate(*event->capture, cudaErrorStreamCaptureImplicit);
    stream->capture = event->capture;
    for (auto [other, count] : event->frontier) stream->frontier[other] = std::max(stream->frontier[other], count);
    return cudaSuccess;
}

// Capture

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    std::lock_guard hold(mutex);
    if (resolve(stream) == streams[0]) return fail(cudaErrorStreamCaptureUnsupported);
    if (stream->capture) return fail(cudaErrorIllegalState);
    unsigned long long id = ++null_gpu_counters[CAPTURES];
    stream->capture = captures.emplace_back(new Capture{id, stream, mode});
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t origin, cudaGraph_t *out) {
    std::lock_guard hold(mutex);
    std::shared_ptr<Capture> capture = resolve(origin)->capture;
    *out = nullptr;
    if (!capture) return fail(cudaErrorIllegalState);
    if (capture->origin != origin) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
    Frontier joined = origin->frontier;
    bool unjoined = false;
    for (cudaStream_t stream : streams) {
        if (stream->capture != capture) continue;
        unjoined |= stream->frontier[stream] > joined[stream];
        stream->capture = nullptr;
        stream->frontier.clear();
    }
    capture->ended = true;
    std::erase(captures, capture);
    if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    if (unjoined) return fail(cudaErrorStreamCaptureUnjoined);
    *out = capture->graph;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *dependencies) {
    std::lock_guard hold(mutex);
    Capture *capture = resolve(stream)->capture.get();
    *status = cudaStreamCaptureStatusNone;
    if (!capture) return cudaSuccess;
    *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
    if (dependencies) *dependencies = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

// Graphs. An executable graph is the graph itself, which is never freed.

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
    *count = graph->nodes.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long) {
    *out = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(out, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    null_gpu_counters[REPLAYS]++;
    return launch(stream, [=] {
        cudaError_t error = cudaSuccess;
        replaying = true;
        for (const Work &node : cudaGraph_t(graph)->nodes)
            if (node && !error) error = node();
        replaying = false;
        return error ? fail(error) : error;
    });
}
}
