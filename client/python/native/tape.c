#include "client/python/native/tape.h"

#define TAPE_CAPSULE "torch_gcd.tape"

Tape *tape_of(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, TAPE_CAPSULE);
}

static void free_tape(PyObject *capsule) {
    Tape *tape = tape_of(capsule);
    for (size_t i = 0; i < tape->count; i++)
        if (tape->slots[i].memory.handle)
            tape->shim->delete_tensor_object(tape->slots[i].memory.handle);
    free(tape);
}

PyObject *tape_new(const Shim *shim, size_t count, Tape **tape) {
    if (!(*tape = calloc(1, sizeof **tape + count * sizeof(Tensor))))
        return PyErr_NoMemory();
    (*tape)->shim = shim;
    (*tape)->count = count;
    PyObject *capsule = PyCapsule_New(*tape, TAPE_CAPSULE, free_tape);
    if (!capsule) {
        free(*tape);
        *tape = NULL;
    }
    return capsule;
}

bool tape_read(Tape *tape, size_t slot, bool is_last, Tensor *tensor, Error *error) {
    Handle kept = tape->slots[slot].memory.handle;
    *tensor = tape->slots[slot];
    if (is_last) {
        tape->slots[slot].memory.handle = NULL;
        return true;
    }
    tensor->memory.handle = NULL;
    return !kept || !tape->shim->new_tensor_handle(kept, &tensor->memory.handle) ||
           error_set(error, ERROR_DEVICE, "PyTorch cannot share a saved tensor");
}
