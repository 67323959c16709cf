/* One call of a program. The GIL is held only to convert and to call back. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/marshal.h"

static bool adopt_results(TorchHost *host, PyObject *results, HostCall *call, Error *error) {
    size_t count = (size_t)PyList_Size(results);
    Handle *handles = count == call->result_count ? calloc(count + 1, sizeof *handles) : NULL;
    for (size_t i = 0; i < count; i++) {
        Handle handle = PyCapsule_GetPointer(PyList_GetItem(results, (Py_ssize_t)i), NULL);
        if (handles)
            handles[i] = handle;
        else
            torch_drop(host, handle);
    }
    bool done = handles ? torch_adopt_all(host, handles, call, error)
                : count == call->result_count
                    ? error_set(error, ERROR_MEMORY, "out of memory")
                    : error_set(error, ERROR_INVALID,
                                "the op gave another number of results than when it was traced");
    free(handles);
    return done;
}

/* An exception from the op stays set, and is what the caller sees. */
static bool call_back(Host *host, uint32_t position, HostCall *call, Error *error) {
    PythonHost *caller = (PythonHost *)host;
    torch_leave(&caller->host);
    PyEval_RestoreThread(caller->thread);
    PyObject *operands = native_operands(&caller->host, call);
    PyObject *results = operands
                            ? PyObject_CallMethod(caller->caller, "step", "INN", position, operands,
                                                  native_list(call->scalars, call->scalar_count))
                            : NULL;
    Error ignored;
    torch_enter(&caller->host, &ignored); /* if it fails, so does the next step */
    bool done = results ? adopt_results(&caller->host, results, call, error)
                        : error_set(error, ERROR_DEVICE, "the op raised an exception");
    Py_XDECREF(results);
    caller->thread = PyEval_SaveThread();
    return done;
}

static bool invoke(PythonHost *python, Program *program, Invocation *call, Error *error) {
    Host *host = &python->host.base;
    host->allocate = native_allocate;
    host->library = native_library;
    host->opaque = call_back;
    host->record_opaque = native_record_opaque;
    host->reserve = native_reserve;
    host->weights = native_weights;
    python->thread = PyEval_SaveThread();
    bool done = torch_enter(&python->host, error) && program_run(program, host, call, error);
    torch_leave(&python->host);
    PyEval_RestoreThread(python->thread);
    return done;
}

/* Backward's list is emptied, so that the plan can free each saved tensor when it is done with it.
 */
static PyObject *run(PythonHost *python, Program *program, Marshal *m) {
    Invocation *call = &m->call;
    PyObject *result = NULL;
    Error error;
    if (marshal_inputs(m, program_plan(program, call->direction), &error) &&
        (call->direction == FORWARD || !PyList_SetSlice(m->given, 0, PY_SSIZE_T_MAX, NULL)) &&
        invoke(python, program, call, &error))
        result = marshal_outputs(m, program);
    else if (!PyErr_Occurred())
        native_raise(&error, call->began);
    for (size_t i = 0; i < call->input_count; i++)
        torch_drop(&python->host, call->inputs[i].memory.handle);
    return result;
}

PyObject *native_run(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *tape, *replayer;
    PythonHost python;
    Marshal m = {&python.host};
    Invocation *call = &m.call;
    const char *is_static;
    Py_ssize_t static_count;
    unsigned long long settings;
    int may_take;
    if (!PyArg_ParseTuple(args, "OO!OpOOy#K", &capsule, &PyList_Type, &m.given, &tape, &may_take,
                          &python.caller, &replayer, &is_static, &static_count, &settings) ||
        (tape != Py_None && !(m.tape = tape_of(tape))))
        return NULL;
    m.tapes_tensors = m.is_last = may_take;
    *call = (Invocation){m.tape ? BACKWARD : FORWARD, .input_count = (size_t)PyList_Size(m.given)};
    Program *program = PyCapsule_GetPointer(capsule, PROGRAM_CAPSULE);
    const TorchDevice *device = program ? PyCapsule_GetContext(capsule) : NULL;
    const Plan *plan = device ? program_plan(program, call->direction) : NULL;
    if (!plan || !(call->replayer = PyCapsule_GetPointer(replayer, REPLAYER_CAPSULE)))
        return PyErr_Format(PyExc_ValueError,
                            "the program is not loaded on a device, or has no such plan");
    Error error;
    if (!torch_host(&python.host, device->shim, device->ordinal, &error))
        return native_raise(&error, false);
    python.host.base.library_settings = settings;
    python.host.base.part = may_take ? torch_part : NULL;
    if (!(call->inputs = calloc(call->input_count + plan->n_outputs + 1, sizeof(Tensor))))
        return PyErr_NoMemory();
    call->outputs = call->inputs + call->input_count;
    call->is_static = (size_t)static_count == call->input_count ? (const bool *)is_static : NULL;

    PyObject *outputs = run(&python, program, &m);
    free(call->inputs);
    int input = -1;
    const char *reason = call->gave_up ? replayer_reason(call->replayer, &input) : NULL;
    return outputs ? Py_BuildValue("(Nzi)", outputs, reason, input) : NULL;
}
