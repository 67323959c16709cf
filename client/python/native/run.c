/* One call of a program. Tensors cross as the nameless capsules of torch._C._aoti, each of which
 * holds a handle that its receiver must drop. The GIL is held only to convert and to call back. */
#include "client/python/native/native.h"

typedef struct {
    TorchHost host;
    PyObject *callback;
    PyThreadState *thread;
} Caller;

static void drop_capsules(const TorchHost *host, PyObject *list, Py_ssize_t first) {
    for (Py_ssize_t i = first; i < PyList_Size(list); i++)
        if (PyCapsule_CheckExact(PyList_GetItem(list, i)))
            torch_drop(host, PyCapsule_GetPointer(PyList_GetItem(list, i), NULL));
}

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
    size_t taken = 0;
    bool done = (size_t)PyList_Size(results) == call->result_count ||
                error_set(error, ERROR_INVALID,
                          "the op gave another number of results than when it was traced");
    for (; done && taken < call->result_count; taken++)
        done = torch_adopt(host,
                           PyCapsule_GetPointer(PyList_GetItem(results, (Py_ssize_t)taken), NULL),
                           &call->results[taken], error);
    drop_capsules(host, results, (Py_ssize_t)taken);
    for (size_t i = 0; !done && i + 1 < taken; i++)
        torch_drop(host, call->results[i].memory.handle);
    return done;
}

/* An exception from the op stays set, and is what the caller sees. */
static bool call_back(Host *host, uint32_t position, HostCall *call, Error *error) {
    Caller *caller = (Caller *)host;
    PyEval_RestoreThread(caller->thread);
    PyObject *operands = PyList_New(0);
    for (size_t i = 0; operands && i < call->operand_count; i++)
        native_append(&operands, capsule_of(&caller->host, &call->operands[i]));
    PyObject *results = operands
                            ? PyObject_CallFunction(caller->callback, "INN", position, operands,
                                                    list_of(call->scalars, call->scalar_count))
                            : NULL;
    bool done = results ? adopt_results(&caller->host, results, call, error)
                        : error_set(error, ERROR_DEVICE, "the op raised an exception");
    Py_XDECREF(results);
    caller->thread = PyEval_SaveThread();
    return done;
}

static bool read_inputs(const TorchHost *host, PyObject *list, Tensor *inputs, Error *error) {
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (PyCapsule_CheckExact(item)) {
            if (!torch_describe(host, PyCapsule_GetPointer(item, NULL), &inputs[i], error))
                return error_wrap(error, "input %zd", i);
            continue;
        }
        inputs[i] = (Tensor){.sizes = {PyLong_AsLongLong(item)}};
        if (PyErr_Occurred()) {
            PyErr_Clear();
            return error_set(error, ERROR_UNSUPPORTED, "input %zd is not a 64-bit integer", i);
        }
    }
    return true;
}

/* Aliases are described, so that Python can make views that autograd knows of. */
static PyObject *convert_output(const TorchHost *host, const Gcd__Output *output,
                                const Tensor *tensor, const Tensor *outputs) {
    if (output->kind == GCD__OUTPUT__KIND__FRESH)
        return capsule_of(host, tensor);
    if (output->kind == GCD__OUTPUT__KIND__SCALAR)
        return PyLong_FromLongLong(tensor->sizes[0]);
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

PyObject *native_run(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *list, *result = NULL;
    Caller caller;
    if (!PyArg_ParseTuple(args, "OO!O", &capsule, &PyList_Type, &list, &caller.callback))
        return NULL;
    Program *program = PyCapsule_GetPointer(capsule, PROGRAM_CAPSULE);
    const TorchDevice *device = program ? PyCapsule_GetContext(capsule) : NULL;
    if (!device)
        return PyErr_Format(PyExc_ValueError, "the program is not loaded on a device");

    const Plan *plan = program_plan(program);
    size_t count = (size_t)PyList_Size(list);
    Tensor *inputs = malloc((count + plan->n_outputs + 1) * sizeof *inputs);
    Error error;
    bool began = false, done = torch_host(&caller.host, device->shim, device->ordinal, &error) &&
                               (inputs ? read_inputs(&caller.host, list, inputs, &error)
                                       : error_set(&error, ERROR_MEMORY, "out of memory"));
    if (done) {
        caller.host.base.opaque = call_back;
        caller.thread = PyEval_SaveThread();
        done =
            program_run(program, &caller.host.base, inputs, count, inputs + count, &began, &error);
        PyEval_RestoreThread(caller.thread);
    }
    if (done)
        result = convert_outputs(&caller.host, plan, inputs + count);
    else if (!PyErr_Occurred())
        native_raise(&error, began);
    drop_capsules(&caller.host, list, 0);
    free(inputs);
    return result;
}
