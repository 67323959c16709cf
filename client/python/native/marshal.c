/* From Python's list of a call's inputs to libgcd's tensors, and back for its outputs. PyTorch
 * converts all of a call's tensors at once, to or from the nameless capsules of torch._C._aoti.
 * Each of those holds a handle that its receiver must drop. */
#define PY_SSIZE_T_CLEAN
#include "client/python/native/marshal.h"

#include "common/plan/plan.h"

static PyObject *to_capsules, *from_capsules;

/* Gives up the list, which may be NULL. */
static PyObject *convert(PyObject **function, const char *name, PyObject *list) {
    if (list && !*function) {
        PyObject *module = PyImport_ImportModule("torch_gcd._private.tensors");
        *function = module ? PyObject_GetAttrString(module, name) : NULL;
        Py_XDECREF(module);
    }
    PyObject *result =
        list && *function ? PyObject_CallFunctionObjArgs(*function, list, NULL) : NULL;
    Py_XDECREF(list);
    return result;
}

static PyObject *item_at(PyObject *list, size_t position) {
    return PyList_GetItem(list, (Py_ssize_t)position);
}

static bool is_token(const Plan *plan, size_t position) {
    return position < plan->n_inputs && !plan->inputs[position]->input;
}

static bool is_tensor(const Marshal *m, const Plan *plan, size_t position) {
    return m->tape ? item_at(m->given, position) != Py_None
                   : position < plan->n_inputs && plan_input_type(plan, position);
}

static bool take_handles(const Marshal *m, const Plan *plan) {
    PyObject *tensors = PyList_New(0);
    for (size_t i = 0; tensors && i < m->call.input_count; i++)
        if (is_tensor(m, plan, i) && PyList_Append(tensors, item_at(m->given, i)) != 0)
            Py_CLEAR(tensors);
    PyObject *capsules = convert(&to_capsules, "to_capsules", tensors);
    if (!capsules)
        return false;
    for (size_t i = 0, next = 0; i < m->call.input_count; i++)
        if (is_tensor(m, plan, i))
            m->call.inputs[i].memory.handle = PyCapsule_GetPointer(item_at(capsules, next++), NULL);
    Py_DECREF(capsules);
    return true;
}

static bool read_input(const Marshal *m, const Plan *plan, size_t i, Error *error) {
    Tensor *input = &m->call.inputs[i];
    if (input->memory.handle)
        return is_token(plan, i) || torch_describe(m->host, input->memory.handle, input, error) ||
               error_wrap(error, "input %zu", i);
    PyObject *item = item_at(m->given, i);
    if (item == Py_None && m->tape)
        return i >= m->tape->count || tape_read(m->tape, i, m->is_last, input, error);
    input->sizes[0] = PyLong_AsLongLong(item);
    if (!PyErr_Occurred())
        return true;
    PyErr_Clear();
    return error_set(error, ERROR_UNSUPPORTED, "input %zu is not a 64-bit integer", i);
}

bool marshal_inputs(Marshal *m, const Plan *plan, Error *error) {
    if (m->tape && m->tape->is_spent)
        return error_set(error, ERROR_INVALID, "an earlier backward has freed the saved tensors");
    if (m->tape)
        m->tape->is_spent = m->is_last;
    bool done = take_handles(m, plan);
    for (size_t i = 0; done && i < m->call.input_count; i++)
        done = read_input(m, plan, i, error);
    return done;
}

/* Aliases are described, so that Python can make views that autograd knows of. */
static PyObject *describe_alias(const Gcd__Output *output, const Tensor *tensor,
                                const Tensor *outputs) {
    bool of_output = output->kind == GCD__OUTPUT__KIND__VIEW_OF_OUTPUT;
    return Py_BuildValue(
        "(iINNL)", output->kind, output->origin, native_list(tensor->sizes, (size_t)tensor->rank),
        native_list(tensor->strides, (size_t)tensor->rank),
        (long long)(tensor->offset - (of_output ? outputs[output->origin].offset : 0)));
}

/* Whether the caller is to get it as a new tensor. */
static bool is_fresh(const Invocation *call, size_t position) {
    return call->plan->outputs[position]->kind == GCD__OUTPUT__KIND__FRESH &&
           call->outputs[position].memory.handle;
}

/* Python makes a view from its base, so a saved tensor that is one's base stays off the tape. */
static void fill_tape(Marshal *m, Tape *tape, size_t first_saved) {
    const Plan *plan = m->call.plan;
    bool takes_tensors = m->tapes_tensors;
    for (size_t i = 0; i < plan->n_outputs; i++)
        takes_tensors &= plan->outputs[i]->kind != GCD__OUTPUT__KIND__VIEW_OF_OUTPUT ||
                         plan->outputs[i]->origin < first_saved;
    for (size_t i = first_saved; i < plan->n_outputs; i++) {
        Tensor *output = &m->call.outputs[i];
        if (plan->outputs[i]->kind == GCD__OUTPUT__KIND__SCALAR ||
            (takes_tensors && is_fresh(&m->call, i) && !output->offset)) {
            tape->slots[i - first_saved] = *output;
            output->memory.handle = NULL;
        }
    }
}

static PyObject *fresh_tensors(const Marshal *m) {
    PyObject *capsules = PyList_New(0);
    for (size_t i = 0; i < m->call.plan->n_outputs; i++) {
        if (!is_fresh(&m->call, i))
            continue;
        if (capsules)
            native_append(&capsules, native_capsule(m->host, &m->call.outputs[i]));
        torch_drop(m->host, m->call.outputs[i].memory.handle);
    }
    return convert(&from_capsules, "from_capsules", capsules);
}

static PyObject *other_output(const Marshal *m, size_t position, bool is_saved) {
    const Gcd__Output *output = m->call.plan->outputs[position];
    const Tensor *tensor = &m->call.outputs[position];
    if (output->kind == GCD__OUTPUT__KIND__SCALAR && !is_saved)
        return PyLong_FromLongLong(tensor->sizes[0]);
    if (output->kind == GCD__OUTPUT__KIND__INPUT && is_saved)
        return Py_XNewRef(item_at(m->given, output->origin));
    if (output->kind == GCD__OUTPUT__KIND__INPUT ||
        output->kind == GCD__OUTPUT__KIND__VIEW_OF_INPUT ||
        output->kind == GCD__OUTPUT__KIND__VIEW_OF_OUTPUT)
        return describe_alias(output, tensor, m->call.outputs);
    return Py_NewRef(Py_None);
}

PyObject *marshal_outputs(Marshal *m, const Program *program) {
    size_t count = m->call.plan->n_outputs, first_saved = count;
    bool saves = m->call.direction == FORWARD && program_plan(program, BACKWARD);
    Tape *tape = NULL;
    PyObject *capsule = saves ? tape_new(m->host->shim, program_saved(program), &tape) : NULL;
    if (capsule)
        fill_tape(m, tape, first_saved -= tape->count);
    PyObject *fresh = fresh_tensors(m);
    PyObject *list = fresh && (capsule || !saves) ? PyList_New(0) : NULL;
    for (size_t i = 0, next = 0; list && i < count; i++)
        native_append(&list, is_fresh(&m->call, i) ? Py_XNewRef(item_at(fresh, next++))
                                                   : other_output(m, i, i >= first_saved));
    if (capsule)
        native_append(&list, capsule);
    Py_XDECREF(fresh);
    return list;
}
