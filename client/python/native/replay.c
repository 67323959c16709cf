/* What CUDA graphs need of Python. All of it is rare, and none of it may fail a call. */
#include "client/python/native/native.h"

static ReplayCounts counts;

typedef struct {
    Workspace base;
    PyObject *object; /* a _cudagraphs.Workspace */
    PyGILState_STATE state;
} PythonWorkspace;

/* An interrupt is raised again afterwards. */
static void forget_exception(void) {
    bool is_interrupt = PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    PyErr_Clear();
    if (is_interrupt)
        PyErr_SetInterrupt();
}

/* Gives up the result of a call, which is a count, or else gives -1. */
static long long take_number(PyObject *result) {
    long long number = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    forget_exception();
    return number;
}

static void free_workspace(Workspace *workspace) {
    PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(((PythonWorkspace *)workspace)->object);
    PyGILState_Release(state);
    free(workspace);
}

static bool is_in_synchronize(PyObject *frame) {
    PyObject *code = PyObject_GetAttrString(frame, "f_code");
    PyObject *name = code ? PyObject_GetAttrString(code, "co_name") : NULL;
    bool is = !name || !PyUnicode_CompareWithASCIIString(name, "synchronize");
    Py_XDECREF(name);
    Py_XDECREF(code);
    return is;
}

/* It runs no bytecode, so no other thread can move between the look and the capture. */
static bool may_be_waiting_for_the_gpu(void) {
    PyObject *list_frames = PySys_GetObject("_current_frames");
    PyObject *frames = list_frames ? PyObject_CallNoArgs(list_frames) : NULL, *frame;
    bool found = !frames;
    for (Py_ssize_t at = 0; !found && PyDict_Next(frames, &at, NULL, &frame);)
        found = is_in_synchronize(frame);
    Py_XDECREF(frames);
    PyErr_Clear();
    return found;
}

static void leave(Workspace *workspace) {
    PythonWorkspace *w = (PythonWorkspace *)workspace;
    take_number(PyObject_CallMethod(w->object, "leave", NULL));
    PyGILState_Release(w->state);
}

/* The GIL is kept until `leave`, but for the launches of Triton kernels. Another thread's
 * torch.cuda.synchronize() would fail during the capture, and a finalizer could spoil it. */
static bool enter(Workspace *workspace, void *stream, Error *error) {
    PythonWorkspace *w = (PythonWorkspace *)workspace;
    w->state = PyGILState_Ensure();
    if (take_number(PyObject_CallMethod(w->object, "enter", "N", PyLong_FromVoidPtr(stream))) < 0) {
        PyGILState_Release(w->state);
        return error_set(error, ERROR_DEVICE, "PyTorch cannot make a pool of memory");
    }
    if (!may_be_waiting_for_the_gpu())
        return true;
    leave(workspace);
    return false;
}

static bool launch(void *function, Error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(function);
    bool done = result;
    Py_XDECREF(result);
    forget_exception();
    PyGILState_Release(state);
    return done || error_set(error, ERROR_DEVICE, "a Triton kernel cannot be launched");
}

static void free_launch(void *function) {
    PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF((PyObject *)function);
    PyGILState_Release(state);
}

/* `enter` has taken the GIL, and has made the capture's stream PyTorch's current one. If this
 * fails, the plain steps follow, and raise what they must. */
bool native_record_opaque(Host *host, Device *device, uint32_t position, HostCall *call,
                          Error *error) {
    PythonHost *python = (PythonHost *)host;
    PyObject *operands = native_operands(&python->host, call);
    PyObject *function =
        operands ? PyObject_CallMethod(python->caller, "bind", "INN", position, operands,
                                       native_list(call->scalars, call->scalar_count))
                 : NULL;
    if (!function) {
        forget_exception();
        return error_set(error, ERROR_DEVICE, "a Triton kernel cannot be given its operands");
    }
    bool is_emulated = !python->host.shim->get_stream;
    bool done =
        is_emulated
            ? emulator_capture_callback(device, (Callback){launch, free_launch, function}, error)
            : launch(function, error);
    if (!is_emulated || !done)
        free_launch(function);
    return done;
}

Workspace *native_reserve(Host *host, size_t bytes) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *object =
        PyObject_CallMethod(((PythonHost *)host)->caller, "reserve", "n", (Py_ssize_t)bytes);
    long long address = take_number(object ? PyObject_GetAttrString(object, "address") : NULL);
    PythonWorkspace *made = address > 0 ? malloc(sizeof *made) : NULL;
    char *data = (char *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
    if (made)
        *made = (PythonWorkspace){{data, free_workspace, enter, leave}, object};
    else
        Py_XDECREF(object);
    PyGILState_Release(state);
    return made ? &made->base : NULL;
}

Weights native_weights(Host *host) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *pair = PyObject_CallMethod(((PythonHost *)host)->caller, "weights", NULL);
    int moved = (int)take_number(pair ? PySequence_GetItem(pair, 0) : NULL);
    long long sets = take_number(pair ? PySequence_GetItem(pair, 1) : NULL);
    Py_XDECREF(pair);
    PyGILState_Release(state);
    return (Weights){moved, sets > 0 ? (size_t)sets : 0};
}

static void free_replayer(PyObject *capsule) {
    replayer_free(PyCapsule_GetPointer(capsule, REPLAYER_CAPSULE));
}

PyObject *native_new_replayer(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *choice;
    unsigned long long limit;
    ReplayMode mode;
    Error error;
    if (!PyArg_ParseTuple(args, "OOK", &capsule, &choice, &limit))
        return NULL;
    const TorchDevice *device = PyCapsule_GetPointer(capsule, DEVICE_CAPSULE);
    if (!device)
        return NULL;
    if (choice != Py_None)
        mode = choice == Py_True ? REPLAY_ALWAYS : REPLAY_NEVER;
    else if (!replayer_default_mode(&mode, &error))
        return native_raise(&error, false);
    Replayer *replayer = replayer_new(device->device, mode, limit, &counts);
    PyObject *result =
        replayer ? PyCapsule_New(replayer, REPLAYER_CAPSULE, free_replayer) : PyErr_NoMemory();
    if (!result)
        replayer_free(replayer);
    return result;
}

PyObject *native_replay_counts(PyObject *module, PyObject *args) {
    (void)module, (void)args;
    return Py_BuildValue("{sK sK sK}", "cudagraph_records", atomic_load(&counts.records),
                         "cudagraph_replays", atomic_load(&counts.replays), "cudagraph_skips",
                         atomic_load(&counts.skips));
}
