/* A driver for two GPUs that runs nothing, and holds its caller to the rules of cuda.h: a module, a
 * stream or a graph serves only in its own context, an unsafe call spoils a capture, and a graph
 * needs its modules. Threads must take turns. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_MEMORY = 2, WRONG_CONTEXT = 201, BAD_HANDLE = 400, UNSAFE = 900, SPOILED = 901 };
enum { NOT_READY = 600, RELAXED = 2, MAJOR = 75, MOST = 64 };

typedef struct {
    int gpu;
    bool is_loaded;
} Module;

typedef struct {
    void *data;
    void (*destroy)(void *data);
    int references;
} Object;

typedef struct {
    int gpu, module_count, object_count;
    Module *modules[MOST];
    Object *objects[MOST];
} Graph;

typedef struct {
    int gpu, mode;
    Graph *captured;
    bool is_spoiled;
} Stream;

int fake_modules, fake_allocations, fake_events; /* those alive */
int fake_launches, fake_replays;
bool fake_is_full;

static int contexts[] = {0, 1};
static Stream streams[MOST];
static int stream_count;
static _Thread_local int *stack[MOST], depth, mode;

int fake_current_gpu(void) {
    return depth ? *stack[depth - 1] : -1;
}

static int in_context_of(const Stream *stream) {
    return depth && (!stream || stream->gpu == fake_current_gpu()) ? 0 : WRONG_CONTEXT;
}

static int unsafe(bool in_any_mode) {
    int result = in_context_of(NULL);
    for (Stream *s = streams; s < streams + stream_count; s++) {
        if (s->captured && (in_any_mode || (mode != RELAXED && s->mode != RELAXED))) {
            s->is_spoiled = true;
            result = UNSAFE;
        }
    }
    return result;
}

static int run(Module *module, Stream *stream) {
    if (!module->is_loaded)
        return BAD_HANDLE;
    if (module->gpu != fake_current_gpu() || in_context_of(stream))
        return WRONG_CONTEXT;
    if (stream && stream->captured)
        stream->captured->modules[stream->captured->module_count++] = module;
    else
        fake_launches++;
    return fake_is_full ? NO_MEMORY : 0;
}

#define GIVES(name, type, value, ...)                                                              \
    int name(type *out, ##__VA_ARGS__) {                                                           \
        *out = value;                                                                              \
        return 0;                                                                                  \
    }
#define RETURNS(name, result, ...)                                                                 \
    int name(__VA_ARGS__) {                                                                        \
        return result;                                                                             \
    }

// NOLINTBEGIN(bugprone-macro-parentheses)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGet, int, ordinal, int ordinal)
GIVES(cuDevicePrimaryCtxRetain, int *, &contexts[gpu], int gpu)
GIVES(cuModuleGetFunction, Module *, module, Module *module)
GIVES(cuCtxPopCurrent_v2, int *, stack[--depth])
RETURNS(cuInit, 0, void)
RETURNS(cuGetErrorString, 0, void)
RETURNS(cuDevicePrimaryCtxRelease_v2, 0, void)
RETURNS(cuStreamDestroy_v2, 0, void)
RETURNS(cuCtxSynchronize, unsafe(true), void)
RETURNS(cuMemcpy, unsafe(true), void)
RETURNS(cuMemcpyDtoDAsync_v2, in_context_of(NULL), void)
// NOLINTEND(bugprone-macro-parentheses)

int cuDeviceGetAttribute(int *value, int attribute) {
    const char *given = getenv("FAKE_CAPABILITY");
    int capability = given ? (int)strtol(given, NULL, 10) : 90;
    *value = attribute == MAJOR ? capability / 10 : capability % 10;
    return 0;
}

int cuDeviceGetName(char *name, int length) {
    snprintf(name, (size_t)length, "a fake card");
    return 0;
}

int cuCtxPushCurrent_v2(int *context) {
    stack[depth++] = context;
    return 0;
}

/* As cudaSetDevice(), it replaces the top of the stack. */
void fake_set_device(int gpu) {
    depth += !depth;
    stack[depth - 1] = &contexts[gpu];
}

int cuThreadExchangeStreamCaptureMode(int *other) {
    int before = mode;
    mode = *other;
    *other = before;
    return 0;
}

/* Modules. None is ever freed, so that a late use shows. */

int cuModuleLoadData(Module **module) {
    *module = malloc(sizeof **module);
    **module = (Module){fake_current_gpu(), true};
    fake_modules++;
    return unsafe(false);
}

int cuModuleUnload(Module *module) {
    int result = module->gpu == fake_current_gpu() ? unsafe(false) : WRONG_CONTEXT;
    module->is_loaded = result;
    fake_modules -= !result;
    return result;
}

int cuLaunchKernel(Module *module, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned rows, unsigned layers, unsigned shared_bytes, Stream *stream) {
    (void)shared_bytes;
    const char *delay = getenv("FAKE_HOST_US");
    if (delay)
        usleep((useconds_t)strtol(delay, NULL, 10));
    return x && y && z && threads && rows && layers ? run(module, stream) : BAD_HANDLE;
}

typedef struct {
    unsigned blocks[3], threads[3], shared_bytes;
    Stream *stream;
} LaunchShape;

int fake_early_launches;

int cuLaunchKernelEx(const LaunchShape *shape, Module *module) {
    fake_early_launches++;
    return shape->blocks[0] && shape->threads[0] ? run(module, shape->stream) : BAD_HANDLE;
}

int cuFuncSetAttribute(Module *module, int attribute, int value) {
    enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
    return module && attribute == MAX_DYNAMIC_SHARED_BYTES && value > 0 ? 0 : BAD_HANDLE;
}

int cuTensorMapEncodeTiled(void *map, int type, unsigned rank, void *data) {
    (void)type, (void)rank;
    return (uintptr_t)map % 64 || (uintptr_t)data % 16 ? BAD_HANDLE : 0;
}

/* Memory */

int cuMemAllocAsync(void **memory, size_t bytes, Stream *stream) {
    *memory = calloc(1, bytes);
    fake_allocations++;
    return in_context_of(stream);
}

int cuMemFreeAsync(void *memory, Stream *stream) {
    free(memory);
    fake_allocations--;
    return in_context_of(stream);
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
    return cuMemAllocAsync(memory, bytes, NULL) | unsafe(false);
}

int cuMemFree_v2(void *memory) {
    return cuMemFreeAsync(memory, NULL) | unsafe(false);
}

/* Events. Each launch takes FAKE_LAUNCH_US of the GPU's time, and FAKE_BEHIND makes it so late that
 * it reaches an event only once asked about it twice. */

typedef struct {
    int launches, queries;
} Event;

int cuEventCreate(Event **event) {
    *event = calloc(1, sizeof **event);
    fake_events++;
    return in_context_of(NULL);
}

int cuEventRecord(Event *event, Stream *stream) {
    event->launches = fake_launches;
    return stream && stream->captured ? UNSAFE : in_context_of(stream);
}

int cuEventQuery(Event *event) {
    return getenv("FAKE_BEHIND") && !event->queries++ ? NOT_READY : unsafe(false);
}

int cuEventElapsedTime(float *milliseconds, const Event *start, const Event *end) {
    const char *each = getenv("FAKE_LAUNCH_US");
    *milliseconds =
        (float)(end->launches - start->launches) * (each ? strtof(each, NULL) : 0) / 1e3F;
    return getenv("FAKE_BEHIND") && !end->queries ? NOT_READY : 0;
}

int cuEventDestroy_v2(Event *event) {
    free(event);
    fake_events--;
    return 0;
}

/* Streams and graphs */

int cuStreamCreate(Stream **stream) {
    *stream = &streams[stream_count++];
    (*stream)->gpu = fake_current_gpu();
    return in_context_of(NULL);
}

int cuStreamGetId(Stream *stream, uintptr_t *id) {
    *id = (uintptr_t)stream;
    return in_context_of(stream);
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    *status = stream && stream->captured ? 1 + stream->is_spoiled : 0;
    return in_context_of(stream);
}

int cuStreamGetCaptureInfo_v2(Stream *stream, int *status, void *id, Graph **graph) {
    (void)id;
    *graph = stream ? stream->captured : NULL;
    return cuStreamIsCapturing(stream, status);
}

int cuStreamBeginCapture_v2(Stream *stream, int how) {
    *stream = (Stream){stream->gpu, how, calloc(1, sizeof(Graph))};
    stream->captured->gpu = stream->gpu;
    return in_context_of(stream);
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    *graph = stream->captured;
    stream->captured = NULL;
    return stream->is_spoiled ? SPOILED : 0;
}

int cuUserObjectCreate(Object **object, void *data, void (*destroy)(void *), int references) {
    *object = malloc(sizeof **object);
    **object = (Object){data, destroy, references};
    return 0;
}

int cuGraphRetainUserObject(Graph *graph, Object *object, int references, int moves) {
    graph->objects[graph->object_count++] = object;
    object->references += moves ? 0 : references;
    return 0;
}

int cuGraphInstantiateWithFlags(Graph **ready, const Graph *graph) {
    *ready = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
    for (int i = 0; i < graph->object_count; i++)
        graph->objects[i]->references++;
    return unsafe(false);
}

int cuGraphLaunch(const Graph *graph, Stream *stream) {
    int result = graph->gpu == fake_current_gpu() ? 0 : WRONG_CONTEXT;
    fake_replays++;
    for (int i = 0; !result && i < graph->module_count; i++)
        result = run(graph->modules[i], stream);
    return result;
}

int cuGraphDestroy(Graph *graph) {
    for (int i = 0; i < graph->object_count; i++)
        if (--graph->objects[i]->references == 0)
            graph->objects[i]->destroy(graph->objects[i]->data);
    free(graph);
    return 0;
}

int cuGraphExecDestroy(Graph *graph) {
    return cuGraphDestroy(graph) | unsafe(false);
}
