/* What the daemon has made of a graph, as the Summary and the Inspection of _native.pyi. */
#include "client/python/native/native.h"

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

static PyObject *describe_passes(const Artifact *artifact) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; i < artifact->n_passes; i++) {
        const Gcd__PassCount *p = artifact->passes[i];
        native_append(&list, Py_BuildValue("(sIsI)", p->name, p->applications, p->skipped_pass,
                                           p->skipped_call));
    }
    return list;
}

PyObject *native_describe(const Program *program) {
    static const char *const outcomes[] = {"misses", "hits", "joined"};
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
    return Py_BuildValue("{ss ss ss sd sd si si si sN sN sN sN ss}", "key", v->compiled->key,
                         "target", v->options->target, "outcome",
                         outcomes[v->compiled->source % COUNT_OF(outcomes)], "request_seconds",
                         v->request_seconds, "load_seconds", v->load_seconds, "kernels", kernels,
                         "products", products, "library", library, "mutated", mutated, "opaque",
                         opaque, "outputs", describe_outputs(program), "passes",
                         describe_passes(v->artifact), "times", v->times ? v->times : "");
}

PyObject *native_describe_inspection(const Gcd__Inspection *inspection) {
    PyObject *stages = PyList_New(0), *work = PyList_New(0);
    for (size_t i = 0; i < inspection->n_stages; i++)
        native_append(&stages, Py_BuildValue("(sd)", inspection->stages[i]->name,
                                             inspection->stages[i]->seconds));
    for (size_t i = 0; i < inspection->n_work; i++) {
        const Gcd__Inspection__Work *w = inspection->work[i];
        PyObject *calls = PyList_New(0);
        for (size_t k = 0; k < w->n_calls; k++)
            native_append(&calls, PyLong_FromUnsignedLong(w->calls[k]));
        native_append(
            &work, Py_BuildValue("(NsNs)", PyBool_FromLong(w->backward), w->name, calls, w->apart));
    }
    return Py_BuildValue("{sN sN}", "stages", stages, "work", work);
}
