/* Compiles a graph for a program that has no PyTorch. It does not hold the GIL while it waits. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/native.h"

#include "client/lib/export/kernels.h"

typedef struct {
    Arena arena;
    Program *program;
    Bytes packed;
} Packing;

static void pack(void *context) {
    Packing *p = context;
    p->packed = kernels_pack(&p->arena, p->program);
}

PyObject *native_export_kernels(PyObject *module, PyObject *args) {
    (void)module;
    ProgramSpec spec = {.options = GCD__OPTIONS__INIT};
    Py_ssize_t length;
    Error error;
    if (!PyArg_ParseTuple(args, "s#sz", &spec.text, &length, &spec.options.target,
                          &spec.hints.nvrtc_dir))
        return NULL;
    if (!spec.options.target[0])
        return PyErr_Format(PyExc_ValueError, "a target is needed");
    spec.length = (size_t)length;
    PyThreadState *thread = PyEval_SaveThread();
    Packing p = {{0}, program_new(&spec, &error)};
    bool done = p.program && arena_try(&p.arena, pack, &p, &error);
    PyEval_RestoreThread(thread);
    PyObject *result =
        done ? PyBytes_FromStringAndSize((const char *)p.packed.data, (Py_ssize_t)p.packed.len)
             : native_raise(&error, false);
    if (p.program)
        program_free(p.program);
    arena_free(&p.arena);
    return result;
}
