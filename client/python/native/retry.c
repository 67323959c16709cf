/* PyTorch's shim prints an exception and returns a bare failure. So what has failed there is done
 * again from Python, where the exception reaches the caller as it would from eager. Should it work
 * this time, the shim gets a second try. */
#include "client/python/native/native.h"
#include "common/plan/plan.h"

/* Gives up `args`. An exception stays set. */
static bool call(const char *name, PyObject *args) {
    PyObject *module = args ? PyImport_ImportModule("torch_gcd._run.retry") : NULL;
    PyObject *result = module ? PyObject_CallMethod(module, name, "O", args) : NULL;
    bool worked = result;
    Py_XDECREF(result);
    Py_XDECREF(module);
    Py_XDECREF(args);
    return worked;
}

/* A recording that fails is followed by the plain steps, which will raise if they must. */
static bool may_repeat(const Host *host) {
    return !host->is_recording && !PyErr_Occurred();
}

bool native_allocate(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error) {
    if (torch_allocate(host, dtype, elements, memory, error))
        return true;
    PyGILState_STATE state = PyGILState_Ensure();
    bool worked = may_repeat(host) &&
                  call("allocate", Py_BuildValue("(iLi)", ((TorchHost *)host)->ordinal,
                                                 (long long)elements, dtype_info(dtype)->bytes));
    PyGILState_Release(state);
    return worked && torch_allocate(host, dtype, elements, memory, error);
}

static PyObject *describe(const TorchHost *host, const Gcd__Library *op, const HostCall *step) {
    PyObject *reals = PyList_New(0);
    for (size_t i = 0; i < op->n_reals; i++)
        native_append(&reals, PyFloat_FromDouble(op->reals[i]));
    return Py_BuildValue("(siINNN)", plan_library_name(op->op), op->backward, op->wanted,
                         native_operands(host, step), native_list(op->integers, op->n_integers),
                         reals);
}

bool native_library(Host *host, const Gcd__Library *op, HostCall *step, Error *error) {
    if (torch_library(host, op, step, error))
        return true;
    PyGILState_STATE state = PyGILState_Ensure();
    bool worked = may_repeat(host) && call("run_library", describe((TorchHost *)host, op, step));
    PyGILState_Release(state);
    return worked && torch_library(host, op, step, error);
}
