/* The module, and the calls that reach the daemon. None of them holds the GIL while it waits. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/native.h"

#include "build_info.h"
#include "client/lib/daemon.h"
#include "common/log.h"
#include "common/plan.h"

#define PLANNED_CAPSULE "torch_gcd.planned"

static PyObject *error_type;

PyObject *native_raise(const Error *error, bool began) {
    PyObject *message =
        PyUnicode_DecodeUTF8(error->message, (Py_ssize_t)strlen(error->message), "replace");
    PyObject *args =
        Py_BuildValue("(NiiO)", message, error->code, error->call, began ? Py_True : Py_False);
    if (args)
        PyErr_SetObject(error_type, args);
    Py_XDECREF(args);
    return NULL;
}

void native_append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) != 0))
        Py_CLEAR(*list);
    Py_XDECREF(item);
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
} Draft;

static void ask_for_draft(void *context) {
    Draft *d = context;
    Arena *arena = &d->program.arena;
    Variant *v = d->program.first = &d->variant;
    Options *options = &d->order.spec.options;
    double started = log_clock();
    if (!options->target[0])
        options->target = d->order.spec.device->target;
    d->reply = program_draft(arena, &d->order.spec, d->kind);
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

static PyObject *draft(PyObject *module, PyObject *args, Gcd__Request__KindCase kind) {
    Draft d = {kind};
    Error error;
    if (!read_order(args, &d.order))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool done = arena_try(&d.program.arena, ask_for_draft, &d, &error);
    PyEval_RestoreThread(thread);
    PyObject *result = !done ? native_raise(&error, false)
                       : kind == GCD__REQUEST__KIND_PLAN
                           ? Py_BuildValue("(NN)", PyCapsule_New(module, PLANNED_CAPSULE, NULL),
                                           native_describe(&d.program))
                           : native_describe_inspection(d.reply->inspection);
    arena_free(&d.program.arena);
    return result;
}

static PyObject *plan(PyObject *module, PyObject *args) {
    return draft(module, args, GCD__REQUEST__KIND_PLAN);
}

static PyObject *inspect(PyObject *module, PyObject *args) {
    return draft(module, args, GCD__REQUEST__KIND_INSPECT);
}

static PyObject *adopt(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *planned, *compiled, *opened;
    Error error;
    if (!PyArg_ParseTuple(args, "OOO", &planned, &compiled, &opened) ||
        !PyCapsule_GetPointer(planned, PLANNED_CAPSULE))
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
    PlaceHints hints;
    const char *reason; /* to count; NULL asks for the ops */
    const char *answer;
} Question;

static void put_question(void *context) {
    Question *q = context;
    Places *places = NEW(&q->arena, Places);
    Error error;
    if (!places_find(places, q->hints, &error))
        arena_raise(&q->arena, &error);
    Request *request =
        daemon_request(&q->arena, q->reason ? GCD__REQUEST__KIND_COUNT : GCD__REQUEST__KIND_OPS);
    if (q->reason)
        request->count = (char *)q->reason;
    const Reply *reply = daemon_ask(&q->arena, places, START_IF_ABSENT, request,
                                    q->reason ? GCD__REPLY__KIND_DONE : GCD__REPLY__KIND_TEXT);
    q->answer = q->reason ? NULL : reply->text;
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
    Question q = {0};
    return PyArg_ParseTuple(args, "z", &q.hints.nvrtc_dir) ? ask(&q) : NULL;
}

static PyObject *count(PyObject *module, PyObject *args) {
    (void)module;
    Question q = {0};
    return PyArg_ParseTuple(args, "sz", &q.reason, &q.hints.nvrtc_dir) ? ask(&q) : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef methods[] = {
        {"open_device", open_device, METH_VARARGS},
        {"compile", compile, METH_VARARGS},
        {"plan", plan, METH_VARARGS},
        {"inspect", inspect, METH_VARARGS},
        {"adopt", adopt, METH_VARARGS},
        {"run", native_run, METH_VARARGS},
        {"new_replayer", native_new_replayer, METH_VARARGS},
        {"replay_counts", native_replay_counts, METH_NOARGS},
        {"ops", ops, METH_VARARGS},
        {"count", count, METH_VARARGS},
        {0},
    };
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "torch_gcd._native", NULL, -1, methods};
    PyObject *module = PyModule_Create(&definition);
    error_type = module ? PyErr_NewException("torch_gcd._native.Error", NULL, NULL) : NULL;
    if (!error_type || PyModule_AddObjectRef(module, "Error", error_type) != 0 ||
        PyModule_AddIntMacro(module, ERROR_UNSUPPORTED) != 0 ||
        PyModule_AddIntMacro(module, ERROR_MEMORY) != 0 ||
        PyModule_AddIntMacro(module, DEFAULT_RERECORD_LIMIT) != 0 ||
        PyModule_AddStringConstant(module, "version", GCD_VERSION) != 0 ||
        PyModule_AddStringConstant(module, "build", GCD_BUILD) != 0)
        Py_CLEAR(module);
    return module;
}
