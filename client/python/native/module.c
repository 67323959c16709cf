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

static PyObject *describe_outputs(const Program *program) {
    const Plan *plan = program_plan(program, FORWARD);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i + program_saved(program) < plan->n_outputs; i++) {
        const Output *output = plan->outputs[i];
        native_append(&list,
                      Py_BuildValue("(iNi)", output->kind, PyBool_FromLong(output->requires_grad),
                                    output->fate_case ? (int)output->copied_to : -1));
    }
    return list;
}

static PyObject *describe(const Program *program) {
    const Variant *v = program->first;
    PyObject *mutated = PyList_New(0), *opaque = PyList_New(0);
    int kernels = 0, products = 0, library = 0;
    for (size_t i = 0; i < v->plans[FORWARD]->n_inputs; i++)
        if (v->plans[FORWARD]->inputs[i]->mutated)
            native_append(&mutated, PyLong_FromSize_t(i));
    for (Direction d = FORWARD; d <= BACKWARD && v->plans[d]; d++) {
        for (size_t i = 0; i < v->plans[d]->n_steps; i++) {
            const Step *step = v->plans[d]->steps[i];
            kernels += step->kind_case == GCD__STEP__KIND_LAUNCH;
            products += step->kind_case == GCD__STEP__KIND_MATMUL;
            library += step->kind_case == GCD__STEP__KIND_LIBRARY;
            if (step->kind_case == GCD__STEP__KIND_OPAQUE)
                native_append(&opaque, Py_BuildValue("(Is)", step->call, step->opaque->reason));
        }
    }
    return Py_BuildValue("{ss ss si sd sd si si si sN sN sN}", "key", v->compiled->key, "target",
                         v->options->target, "source", v->compiled->source, "request_seconds",
                         v->request_seconds, "load_seconds", v->load_seconds, "kernels", kernels,
                         "products", products, "library", library, "mutated", mutated, "opaque",
                         opaque, "outputs", describe_outputs(program));
}

/* The arguments of compile() and plan(). False if it has raised. */
static bool read_spec(PyObject *args, ProgramSpec *spec, TorchDevice **device) {
    PyObject *capsule;
    Py_ssize_t length;
    *spec = (ProgramSpec){.options = GCD__OPTIONS__INIT};
    if (!PyArg_ParseTuple(args, "Os#sz", &capsule, &spec->text, &length, &spec->options.target,
                          &spec->hints.nvrtc_dir))
        return false;
    *device = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, DEVICE_CAPSULE);
    if (capsule == Py_None && !spec->options.target[0])
        PyErr_SetString(PyExc_ValueError, "a device or a target is needed");
    spec->length = (size_t)length;
    spec->device = *device ? (*device)->device : NULL;
    spec->options.hosted = true;
    return !PyErr_Occurred();
}

static PyObject *compile(PyObject *module, PyObject *args) {
    (void)module;
    ProgramSpec spec;
    TorchDevice *device;
    if (!read_spec(args, &spec, &device))
        return NULL;
    Error error;
    PyThreadState *thread = PyEval_SaveThread();
    Program *program = program_new(&spec, &error);
    PyEval_RestoreThread(thread);
    if (!program)
        return native_raise(&error, false);
    PyObject *result = PyCapsule_New(program, PROGRAM_CAPSULE, free_program);
    if (!result) {
        program_free(program);
        return NULL;
    }
    PyCapsule_SetContext(result, device);
    return Py_BuildValue("(NN)", result, describe(program));
}

/* A program with a plan and no kernels, which serves only to be described. */
typedef struct {
    ProgramSpec spec;
    Program program;
    Variant variant;
} Planning;

static void ask_for_plan(void *context) {
    Planning *p = context;
    Arena *arena = &p->program.arena;
    Variant *v = p->program.first = &p->variant;
    Error error;
    double started = log_clock();
    if (!places_find(&p->program.places, p->spec.hints, &error))
        arena_raise(arena, &error);
    Request *request = daemon_request(arena, GCD__REQUEST__KIND_PLAN);
    request->plan = MESSAGE(arena, compile);
    request->plan->graph = graph_parse(arena, p->spec.text, p->spec.length).graph;
    v->options = request->plan->options = &p->spec.options;
    v->compiled =
        daemon_ask(arena, &p->program.places, START_IF_ABSENT, request, GCD__REPLY__KIND_COMPILED)
            ->compiled;
    v->artifact = UNPACK(arena, artifact, v->compiled->artifact);
    plan_validate(arena, v->artifact);
    v->plans[FORWARD] = v->artifact->forward;
    v->plans[BACKWARD] = v->artifact->backward;
    v->request_seconds = log_clock() - started;
}

static PyObject *plan(PyObject *module, PyObject *args) {
    Planning p = {0};
    TorchDevice *device;
    Error error;
    if (!read_spec(args, &p.spec, &device))
        return NULL;
    if (device && !p.spec.options.target[0])
        p.spec.options.target = device->device->target;
    PyThreadState *thread = PyEval_SaveThread();
    bool planned = arena_try(&p.program.arena, ask_for_plan, &p, &error);
    PyEval_RestoreThread(thread);
    PyObject *result = planned ? Py_BuildValue("(NN)", PyCapsule_New(module, PLANNED_CAPSULE, NULL),
                                               describe(&p.program))
                               : native_raise(&error, false);
    arena_free(&p.program.arena);
    return result;
}

static PyObject *adopt(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *planned, *compiled;
    if (!PyArg_ParseTuple(args, "OO", &planned, &compiled) ||
        !PyCapsule_GetPointer(planned, PLANNED_CAPSULE) ||
        !PyCapsule_GetPointer(compiled, PROGRAM_CAPSULE))
        return NULL;
    PyCapsule_SetPointer(planned, PyCapsule_GetPointer(compiled, PROGRAM_CAPSULE));
    PyCapsule_SetContext(planned, PyCapsule_GetContext(compiled));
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
