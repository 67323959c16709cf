/* One call's inputs and outputs, on both sides of Python's boundary. _native.pyi has their forms.
 */
#pragma once

#include "client/python/native/native.h"
#include "client/python/native/tape.h"

typedef struct {
    const TorchHost *host;
    Invocation call; /* its inputs start as zeros */
    PyObject *given;
    bool tapes_tensors; /* of forward */
    Tape *tape;         /* these two are backward's */
    bool is_last;
} Marshal;

/* On failure it has raised, or else has set the error. Either way the caller is to drop the inputs'
 * handles. */
bool marshal_inputs(Marshal *m, const Plan *plan, Error *error);
/* After a run. It takes the fresh outputs' handles, even if it raises. */
PyObject *marshal_outputs(Marshal *m, const Program *program);
