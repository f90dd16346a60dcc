/* A CUDA runtime and driver whose kernels do nothing. null_gpu.py builds it, and adds every other entry point.
 *
 * It describes the card in $NULL_GPU, hands out address space up to that card's memory, and keeps CUDA's rules
 * about capturing a graph and about forking. Whatever is copied to the host reads as zeros.
 *
 * A function is declared with only the leading arguments that it reads.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver_types.h"

typedef void *Handle;

/* The tests read these. */
long null_gpu_launches;
long null_gpu_waits;

/* ---- The card ---- */

typedef struct {
    int major, minor, shared_memory, multiprocessors;
    size_t memory;
} Card;

static Card card(void) {
    Card found = {0};
    sscanf(getenv("NULL_GPU"), "%d %d %d %d %zu", &found.major, &found.minor, &found.shared_memory,
           &found.multiprocessors, &found.memory);
    return found;
}

/* CUDA belongs to the process that first asked for it, and fails in that process's forks. */
int cudaGetDeviceCount(int *count) {
    static pid_t owner;
    if (!owner) owner = getpid();
    *count = 1;
    return owner == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    Card own = card();
    *properties = (struct cudaDeviceProp){
        .name = "null GPU",
        .major = own.major,
        .minor = own.minor,
        .totalGlobalMem = own.memory,
        .multiProcessorCount = own.multiprocessors,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = own.shared_memory,
        .sharedMemPerMultiprocessor = own.shared_memory,
        .l2CacheSize = 4 << 20,
        .warpSize = 32,
        .regsPerBlock = 1 << 16,
        .regsPerMultiprocessor = 1 << 16,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    return cudaSuccess;
}

static int attribute_of_card(enum cudaDeviceAttr which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_memory;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 1 << 16;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    default: return 0;
    }
}

/* The runtime (`cuda`) and the driver (`cu`) number their attributes alike. */
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute_of_card(which); return cudaSuccess; }
int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }

int cudaGetDevice(int *index) { *index = 0; return cudaSuccess; }
int cuCtxGetDevice(int *index) { return cudaGetDevice(index); }
int cudaDriverGetVersion(int *version) { *version = 13000; return cudaSuccess; }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) { *is_active = 1; return cudaSuccess; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -3; return cudaSuccess; }

/* ---- Handles, which only have to differ ---- */

int new_handle(Handle *handle) {
    static uintptr_t last = 4096;
    *handle = (Handle)__sync_add_and_fetch(&last, 64);
    return cudaSuccess;
}

int cuCtxGetCurrent(Handle *context) { *context = (Handle)64; return cudaSuccess; }

/* ---- Memory ---- */

enum { MOST_BLOCKS = 1 << 16 };
static struct { void *start; size_t size; } blocks[MOST_BLOCKS];
static size_t used_memory;
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

static int slot_holding(void *start) {
    int slot = 0;
    while (slot < MOST_BLOCKS - 1 && blocks[slot].start != start) slot++;
    return slot;
}

/* The pages are never touched, so they cost nothing. */
int cudaMalloc(void **start, size_t size) {
    pthread_mutex_lock(&memory_lock);
    int fits = used_memory + size <= card().memory;
    if (fits) {
        int slot = slot_holding(NULL);
        *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        blocks[slot].start = *start;
        blocks[slot].size = size;
        used_memory += size;
    }
    pthread_mutex_unlock(&memory_lock);
    return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

int cudaFree(void *start) {
    pthread_mutex_lock(&memory_lock);
    int slot = slot_holding(start);
    if (start && blocks[slot].start == start) {
        munmap(start, blocks[slot].size);
        used_memory -= blocks[slot].size;
        blocks[slot].start = NULL;
    }
    pthread_mutex_unlock(&memory_lock);
    return cudaSuccess;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
    *total = card().memory;
    *free = *total - used_memory;
    return cudaSuccess;
}

int cudaHostAlloc(void **start, size_t size) { return posix_memalign(start, 4096, size); }
int cuPointerGetAttribute(void **on_device, int which, void *pointer) { *on_device = pointer; return cudaSuccess; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
    memset(attributes, 0, sizeof *attributes);
    return cudaSuccess;
}

/* ---- Capturing a graph: nothing may wait, and no work may go to another stream ---- */

static Handle captured_stream;

int cudaStreamBeginCapture(Handle stream) { captured_stream = stream; return cudaSuccess; }
int cudaStreamEndCapture(Handle stream, Handle *graph) { captured_stream = NULL; return new_handle(graph); }
int cudaGraphGetNodes(Handle graph, void *nodes, size_t *count) { *count = 1; return cudaSuccess; }

int cudaStreamIsCapturing(Handle stream, int *is_capturing) {
    *is_capturing = stream && stream == captured_stream;
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(Handle stream, int *is_capturing, long *id, Handle *graph) {
    if (id) *id = 1;
    if (graph) *graph = (Handle)64;
    return cudaStreamIsCapturing(stream, is_capturing);
}

int cudaStreamWaitEvent(Handle stream) {
    return captured_stream && !stream ? cudaErrorStreamCaptureImplicit : cudaSuccess;
}

static int wait_for_the_card(void) {
    null_gpu_waits++;
    return captured_stream ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

int cudaStreamSynchronize(void) { return wait_for_the_card(); }
int cudaDeviceSynchronize(void) { return wait_for_the_card(); }

/* ---- Kernels ---- */

int count_launch(void) { null_gpu_launches++; return cudaSuccess; }

static int launch_on(Handle stream) {
    count_launch();
    return captured_stream && stream != captured_stream ? cudaErrorStreamCaptureImplicit : cudaSuccess;
}

int cudaLaunchKernel(Handle kernel, dim3 grid, dim3 block, void **arguments, size_t shared_memory, Handle stream) {
    return launch_on(stream);
}

int cuLaunchKernel(Handle kernel, int grid_x, int grid_y, int grid_z, int block_x, int block_y, int block_z,
                   int shared_memory, Handle stream) {
    return launch_on(stream);
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, Handle stream) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return launch_on(stream);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    Card own = card();
    int built_for = own.major == 8 && own.minor > 6 ? 86 : 10 * own.major + own.minor;
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = built_for, .binaryVersion = built_for};
    return cudaSuccess;
}

int cuFuncGetAttribute(int *value, int which) {
    enum { MOST_THREADS = 0, REGISTERS = 4 };
    *value = which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return cudaSuccess;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { *count = 2; return cudaSuccess; }

/* Long, so that whatever times kernels is soon content. */
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 50; return cudaSuccess; }

int cublasLtMatmulAlgoGetHeuristic(Handle library, Handle product, Handle a, Handle b, Handle c, Handle d,
                                   Handle preference, int wanted, void *results, int *found) {
    *found = 1;
    return cudaSuccess;
}

/* ---- Finding the driver's functions ---- */

int succeed(void) { return cudaSuccess; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
    void *own = dlsym(RTLD_DEFAULT, name);
    *function = own ? own : (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* NVIDIA's own libraries would reach the real driver through these. */
int cuGetExportTable(void) { return cudaErrorSymbolNotFound; }
int cuGetProcAddress_v2(void) { return cudaErrorSymbolNotFound; }
