/* Python objects made of libgcd's errors, numbers and tensors. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/native.h"

static PyObject *error_type;

bool native_add_error(PyObject *module) {
    error_type = PyErr_NewException("torch_gcd._native.Error", NULL, NULL);
    return error_type && PyModule_AddObjectRef(module, "Error", error_type) == 0;
}

PyObject *native_raise(const Error *error, bool began) {
    if (error->code == ERROR_INTERRUPTED)
        return NULL;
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

PyObject *native_capsule(const TorchHost *host, const Tensor *tensor) {
    Error error;
    void *view = torch_view(host, tensor, &error);
    return view ? PyCapsule_New(view, NULL, NULL) : native_raise(&error, true);
}

PyObject *native_list(const int64_t *numbers, size_t count) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < count; i++)
        native_append(&list, PyLong_FromLongLong(numbers[i]));
    return list;
}

PyObject *native_operands(const TorchHost *host, const HostCall *call) {
    PyObject *operands = PyList_New(0);
    for (size_t i = 0; operands && i < call->operand_count; i++)
        native_append(&operands, native_capsule(host, &call->operands[i]));
    return operands;
}
