/* The module, and the calls that reach the daemon. None of them holds the GIL while it waits. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/native.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "client/lib/daemon/ask.h"
#include "client/lib/daemon/saved_frames.h"
#include "client/lib/daemon/wait.h"
#include "common/log.h"
#include "common/plan/plan.h"

#define PLANNED_CAPSULE "torch_gcd.planned"

/* Runs Python's signal handlers, which only the main thread may. What they raise stays set. */
static bool has_handler_raised(void) {
    if (syscall(SYS_gettid) != getpid())
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool has_raised = PyErr_Occurred() || PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    return has_raised;
}

/* A device stays open until the process ends, as PyTorch's own do. */
static PyObject *open_device(PyObject *module, PyObject *args) {
    (void)module;
    TorchDevice opened = {0};
    const char *library;
    Error error;
    if (!PyArg_ParseTuple(args, "is", &opened.ordinal, &library))
        return NULL;
    bool cuda = opened.ordinal != GCD_EMULATOR;
    if ((opened.shim = shim_open(library, cuda, &error)))
        opened.device =
            cuda ? device_open_cuda(opened.ordinal, &error) : device_open_emulator(&error);
    TorchDevice *kept = opened.device ? malloc(sizeof *kept) : NULL;
    if (!kept) {
        free(opened.shim);
        return opened.device ? PyErr_NoMemory() : native_raise(&error, false);
    }
    *kept = opened;
    return PyCapsule_New(kept, DEVICE_CAPSULE, NULL);
}

static void free_program(PyObject *capsule) {
    program_free(PyCapsule_GetPointer(capsule, PROGRAM_CAPSULE));
}

enum { MAX_SKIPS = 8 };

/* The arguments of compile(), plan() and inspect(). */
typedef struct {
    ProgramSpec spec;
    TorchDevice *device;
    Gcd__Skip skips[MAX_SKIPS], *skip_list[MAX_SKIPS];
} Order;

static bool read_skips(PyObject *skips, Order *o) {
    Options *options = &o->spec.options;
    options->skips = o->skip_list;
    for (size_t i = 0; i < (size_t)PyTuple_Size(skips) && i < MAX_SKIPS; i++) {
        Gcd__Skip *skip = o->skip_list[options->n_skips++] = &o->skips[i];
        gcd__skip__init(skip);
        skip->last = UINT32_MAX;
        if (!PyArg_ParseTuple(PyTuple_GetItem(skips, (Py_ssize_t)i), "sI", &skip->pass,
                              &skip->first))
            return false;
    }
    return true;
}

/* False if it has raised. */
static bool read_order(PyObject *args, Order *o) {
    PyObject *capsule, *skips = NULL;
    ProgramSpec *spec = &o->spec;
    Py_ssize_t length;
    *spec = (ProgramSpec){.options = GCD__OPTIONS__INIT};
    if (!PyArg_ParseTuple(args, "Os#sz|O!", &capsule, &spec->text, &length, &spec->options.target,
                          &spec->hints.nvrtc_dir, &PyTuple_Type, &skips) ||
        (skips && !read_skips(skips, o)))
        return false;
    o->device = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, DEVICE_CAPSULE);
    if (capsule == Py_None && !spec->options.target[0])
        PyErr_SetString(PyExc_ValueError, "a device or a target is needed");
    spec->length = (size_t)length;
    spec->device = o->device ? o->device->device : NULL;
    spec->options.hosted = true;
    spec->is_trial = skips;
    return !PyErr_Occurred();
}

static PyObject *compile(PyObject *module, PyObject *args) {
    (void)module;
    Order order;
    Error error;
    if (!read_order(args, &order))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    Program *program = program_new(&order.spec, &error);
    PyEval_RestoreThread(thread);
    if (!program)
        return native_raise(&error, false);
    PyObject *result = PyCapsule_New(program, PROGRAM_CAPSULE, free_program);
    if (!result) {
        program_free(program);
        return NULL;
    }
    PyCapsule_SetContext(result, order.device);
    return Py_BuildValue("(NN)", result, native_describe(program));
}

/* For a plan, it makes a program with no kernels, which serves only to be described. */
typedef struct {
    Gcd__Request__KindCase kind;
    Order order;
    const Reply *reply;
    Program program;
    Variant variant;
} DryRun;

static void ask_for_dry_run(void *context) {
    DryRun *d = context;
    Arena *arena = &d->program.arena;
    Variant *v = d->program.first = &d->variant;
    Options *options = &d->order.spec.options;
    double started = log_clock();
    if (!options->target[0])
        options->target = d->order.spec.device->target;
    d->reply = spec_dry_run(arena, &d->order.spec, d->kind);
    if (d->kind != GCD__REQUEST__KIND_PLAN)
        return;
    v->options = options;
    v->compiled = d->reply->compiled;
    v->artifact = UNPACK(arena, artifact, v->compiled->artifact);
    plan_validate(arena, v->artifact);
    v->plans[FORWARD] = v->artifact->forward;
    v->plans[BACKWARD] = v->artifact->backward;
    v->request_seconds = log_clock() - started;
}

static PyObject *dry_run(PyObject *module, PyObject *args, Gcd__Request__KindCase kind) {
    DryRun d = {kind};
    Error error;
    if (!read_order(args, &d.order))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool done = arena_try(&d.program.arena, ask_for_dry_run, &d, &error);
    PyEval_RestoreThread(thread);
    PyObject *result = !done ? native_raise(&error, false)
                       : kind == GCD__REQUEST__KIND_PLAN
                           ? Py_BuildValue("(NN)", PyCapsule_New(module, PLANNED_CAPSULE, NULL),
                                           native_describe(&d.program))
                           : native_describe_inspection(d.reply->inspection);
    arena_free(&d.program.arena);
    return result;
}

static PyObject *plan_only(PyObject *module, PyObject *args) {
    return dry_run(module, args, GCD__REQUEST__KIND_PLAN);
}

static PyObject *inspect(PyObject *module, PyObject *args) {
    return dry_run(module, args, GCD__REQUEST__KIND_INSPECT);
}

static PyObject *adopt(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *planned, *compiled, *opened;
    Error error;
    if (!PyArg_ParseTuple(args, "OOO", &planned, &compiled, &opened))
        return NULL;
    if (PyCapsule_IsValid(planned, PROGRAM_CAPSULE))
        Py_RETURN_NONE;
    if (!PyCapsule_GetPointer(planned, PLANNED_CAPSULE))
        return NULL;
    Program *program = PyCapsule_GetPointer(compiled, PROGRAM_CAPSULE);
    TorchDevice *device = program ? PyCapsule_GetPointer(opened, DEVICE_CAPSULE) : NULL;
    if (!device)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool loaded = program_load(program, device->device, &error);
    PyEval_RestoreThread(thread);
    if (!loaded)
        return native_raise(&error, false);
    PyCapsule_SetPointer(planned, program);
    PyCapsule_SetContext(planned, device);
    PyCapsule_SetName(planned, PROGRAM_CAPSULE);
    PyCapsule_SetDestructor(planned, free_program);
    PyCapsule_SetName(compiled, NULL);
    PyCapsule_SetDestructor(compiled, NULL);
    Py_RETURN_NONE;
}

typedef struct {
    Arena arena;
    PathHints hints;
    Request request;
    Gcd__Reply__KindCase expected;
    const char *answer; /* if it is text */
} Question;

static void put_question(void *context) {
    Question *q = context;
    Paths *paths = NEW(&q->arena, Paths);
    Error error;
    if (!paths_find(paths, q->hints, &error))
        arena_raise(&q->arena, &error);
    const Reply *reply = daemon_ask(&q->arena, paths, START_IF_ABSENT, &q->request, q->expected);
    q->answer = q->expected == GCD__REPLY__KIND_TEXT ? reply->text : NULL;
}

static Question question(Gcd__Request__KindCase kind, Gcd__Reply__KindCase expected) {
    Question q = {.request = GCD__REQUEST__INIT, .expected = expected};
    q.request.kind_case = kind;
    return q;
}

static PyObject *ask(Question *q) {
    Error error;
    PyThreadState *thread = PyEval_SaveThread();
    bool answered = arena_try(&q->arena, put_question, q, &error);
    PyEval_RestoreThread(thread);
    PyObject *result = answered ? Py_BuildValue("z", q->answer) : native_raise(&error, false);
    arena_free(&q->arena);
    return result;
}

static PyObject *ops(PyObject *module, PyObject *args) {
    (void)module;
    Question q = question(GCD__REQUEST__KIND_OPS, GCD__REPLY__KIND_TEXT);
    q.request.ops = &(Gcd__Empty)GCD__EMPTY__INIT;
    q.request.with_op_flags = true;
    return PyArg_ParseTuple(args, "z", &q.hints.nvrtc_dir) ? ask(&q) : NULL;
}

static PyObject *count(PyObject *module, PyObject *args) {
    (void)module;
    Question q = question(GCD__REQUEST__KIND_COUNT, GCD__REPLY__KIND_DONE);
    return PyArg_ParseTuple(args, "sz", &q.request.count, &q.hints.nvrtc_dir) ? ask(&q) : NULL;
}

static PyObject *count_restore(PyObject *module, PyObject *args) {
    (void)module;
    Question q = question(GCD__REQUEST__KIND_RESTORED, GCD__REPLY__KIND_DONE);
    return PyArg_ParseTuple(args, "Iz", &q.request.restored, &q.hints.nvrtc_dir) ? ask(&q) : NULL;
}

static PyObject *frames_dir(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    SavedFrames frames;
    Error error;
    if (!saved_frames_open(&frames, &error))
        return native_raise(&error, false);
    return Py_BuildValue("(NL)", PyUnicode_DecodeFSDefault(frames.dir), frames.most_bytes);
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef methods[] = {
        {"open_device", open_device, METH_VARARGS},
        {"compile", compile, METH_VARARGS},
        {"plan", plan_only, METH_VARARGS},
        {"inspect", inspect, METH_VARARGS},
        {"adopt", adopt, METH_VARARGS},
        {"export_kernels", native_export_kernels, METH_VARARGS},
        {"run", native_run, METH_VARARGS},
        {"new_replayer", native_new_replayer, METH_VARARGS},
        {"replay_counts", native_replay_counts, METH_NOARGS},
        {"ops", ops, METH_VARARGS},
        {"count", count, METH_VARARGS},
        {"count_restore", count_restore, METH_VARARGS},
        {"frames_dir", frames_dir, METH_NOARGS},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "torch_gcd._native", NULL, -1, methods};
    wait_set_interrupter(has_handler_raised);
    PyObject *module = PyModule_Create(&definition);
    if (module && !(native_add_error(module) && native_add_constants(module)))
        Py_CLEAR(module);
    return module;
}
