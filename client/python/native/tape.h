/* What one forward call has saved that Python need never see: sizes, and tensors that only backward
 * reads. Nothing else can write to those, so they need no version check. */
#pragma once

#include <Python.h>

#include "client/python/native/torch_host.h"

typedef struct {
    const Shim *shim;
    bool is_spent;
    size_t count;
    Tensor slots[]; /* by saved value; zero for one that autograd holds */
} Tape;

/* The capsule owns the tape, and the tape its slots' handles. NULL if it has raised. */
PyObject *tape_new(const Shim *shim, size_t count, Tape **tape);
/* NULL if it has raised. */
Tape *tape_of(PyObject *capsule);
/* Gives the caller a handle of its own: the tape's, if `is_last`. */
bool tape_read(Tape *tape, size_t slot, bool is_last, Tensor *tensor, Error *error);
