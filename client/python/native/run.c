/* One call of a program. Tensors cross as the nameless capsules of torch._C._aoti, each of which
 * holds a handle that its receiver must drop. The GIL is held only to convert and to call back. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/native.h"

static PyObject *capsule_of(const TorchHost *host, const Tensor *tensor) {
    Error error;
    void *view = torch_view(host, tensor, &error);
    return view ? PyCapsule_New(view, NULL, NULL) : native_raise(&error, true);
}

static PyObject *list_of(const int64_t *numbers, size_t count) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < count; i++)
        native_append(&list, PyLong_FromLongLong(numbers[i]));
    return list;
}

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
    PyEval_RestoreThread(caller->thread);
    PyObject *operands = PyList_New(0);
    for (size_t i = 0; operands && i < call->operand_count; i++)
        native_append(&operands, capsule_of(&caller->host, &call->operands[i]));
    PyObject *results = operands
                            ? PyObject_CallMethod(caller->caller, "step", "INN", position, operands,
                                                  list_of(call->scalars, call->scalar_count))
                            : NULL;
    bool done = results ? adopt_results(&caller->host, results, call, error)
                        : error_set(error, ERROR_DEVICE, "the op raised an exception");
    Py_XDECREF(results);
    caller->thread = PyEval_SaveThread();
    return done;
}

/* Every handle is taken, even after a failure. */
static bool read_inputs(const TorchHost *host, PyObject *list, const Plan *plan, Tensor *inputs,
                        Error *error) {
    bool done = true;
    for (size_t i = 0, count = (size_t)PyList_Size(list); i < count; i++) {
        PyObject *item = PyList_GetItem(list, (Py_ssize_t)i);
        Handle handle = PyCapsule_CheckExact(item) ? PyCapsule_GetPointer(item, NULL) : NULL;
        bool is_token = i < plan->n_inputs && !plan->inputs[i]->input;
        inputs[i] = (Tensor){{.handle = handle}, .sizes = {handle ? 0 : PyLong_AsLongLong(item)}};
        if (PyErr_Occurred()) {
            PyErr_Clear();
            done = error_set(error, ERROR_UNSUPPORTED, "input %zu is not a 64-bit integer", i);
        } else if (done && handle && !is_token &&
                   !torch_describe(host, handle, &inputs[i], error)) {
            done = error_wrap(error, "input %zu", i);
        }
    }
    return done;
}

/* Aliases are described, so that Python can make views that autograd knows of. */
static PyObject *convert_output(const TorchHost *host, const Gcd__Output *output,
                                const Tensor *tensor, const Tensor *outputs) {
    if (output->kind == GCD__OUTPUT__KIND__FRESH)
        return capsule_of(host, tensor);
    if (output->kind == GCD__OUTPUT__KIND__SCALAR)
        return PyLong_FromLongLong(tensor->sizes[0]);
    if (output->kind == GCD__OUTPUT__KIND__NONE)
        return Py_BuildValue("");
    bool of_output = output->kind == GCD__OUTPUT__KIND__VIEW_OF_OUTPUT;
    return Py_BuildValue(
        "(iINNL)", output->kind, output->origin, list_of(tensor->sizes, (size_t)tensor->rank),
        list_of(tensor->strides, (size_t)tensor->rank),
        (long long)(tensor->offset - (of_output ? outputs[output->origin].offset : 0)));
}

static PyObject *convert_outputs(const TorchHost *host, const Plan *plan, const Tensor *outputs) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < plan->n_outputs; i++) {
        if (list)
            native_append(&list, convert_output(host, plan->outputs[i], &outputs[i], outputs));
        if (plan->outputs[i]->kind == GCD__OUTPUT__KIND__FRESH)
            torch_drop(host, outputs[i].memory.handle);
    }
    return list;
}

static bool invoke(PythonHost *python, Program *program, Invocation *call, Error *error) {
    Host *host = &python->host.base;
    host->opaque = call_back;
    host->reserve = native_reserve;
    host->weights = native_weights;
    python->thread = PyEval_SaveThread();
    bool done = program_run(program, host, call, error);
    PyEval_RestoreThread(python->thread);
    return done;
}

/* Every handle among the inputs is dropped. */
static PyObject *run(PythonHost *python, Program *program, PyObject *list, Invocation *call,
                     Error *error, bool is_ready) {
    const Plan *plan = program_plan(program, call->direction);
    PyObject *result = NULL;
    if (read_inputs(&python->host, list, plan, call->inputs, error) && is_ready &&
        invoke(python, program, call, error))
        result = convert_outputs(&python->host, call->plan, call->outputs);
    else if (!PyErr_Occurred())
        native_raise(error, call->began);
    for (size_t i = 0; i < call->input_count; i++)
        torch_drop(&python->host, call->inputs[i].memory.handle);
    return result;
}

PyObject *native_run(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *list, *replayer;
    PythonHost python;
    const char *is_static;
    Py_ssize_t static_count;
    unsigned long long settings;
    int backward;
    if (!PyArg_ParseTuple(args, "OpO!OOy#K", &capsule, &backward, &PyList_Type, &list,
                          &python.caller, &replayer, &is_static, &static_count, &settings))
        return NULL;
    Program *program = PyCapsule_GetPointer(capsule, PROGRAM_CAPSULE);
    const TorchDevice *device = program ? PyCapsule_GetContext(capsule) : NULL;
    Invocation call = {backward ? BACKWARD : FORWARD, .input_count = (size_t)PyList_Size(list)};
    const Plan *plan = device ? program_plan(program, call.direction) : NULL;
    if (!plan || !(call.replayer = PyCapsule_GetPointer(replayer, REPLAYER_CAPSULE)))
        return PyErr_Format(PyExc_ValueError,
                            "the program is not loaded on a device, or has no such plan");
    if (!(call.inputs = calloc(call.input_count + plan->n_outputs + 1, sizeof(Tensor))))
        return PyErr_NoMemory();
    call.outputs = call.inputs + call.input_count;
    call.is_static = (size_t)static_count == call.input_count ? (const bool *)is_static : NULL;

    Error error;
    bool has_host = torch_host(&python.host, device->shim, device->ordinal, &error);
    python.host.base.library_settings = settings;
    PyObject *outputs = run(&python, program, list, &call, &error, has_host);
    free(call.inputs);
    int input = -1;
    const char *reason = call.gave_up ? replayer_reason(call.replayer, &input) : NULL;
    return outputs ? Py_BuildValue("(Nzi)", outputs, reason, input) : NULL;
}
