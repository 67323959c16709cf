/* The constants that Python shares with C. _native.pyi says what each is. */
#include "client/python/native/native.h"

#include <string.h>

#include "build_info.h"
#include "client/tools/data.h"
#include "common/departures.h"

static PyObject *departures(void) {
    PyObject *list = PyList_New(0);
#define X(counter) native_append(&list, PyUnicode_FromString(&#counter[strlen(DEPARTURE_PREFIX)]));
    DEPARTURES(X)
#undef X
    return list;
}

static PyObject *dtypes(void) {
    PyObject *list = PyList_New(0);
    for (DType dtype = BOOL; dtype < DTYPE_COUNT; dtype++)
        native_append(&list,
                      Py_BuildValue("(ss)", shim_dtype_name(dtype), dtype_info(dtype)->name));
    return list;
}

bool native_add_constants(PyObject *module) {
    PyObject *constants = Py_BuildValue(
        "{ss ss ss sN sN si si si si si si si si}", "version", GCD_VERSION, "build", GCD_BUILD,
        "DATA_HEADER", DATA_HEADER, "DEPARTURES", departures(), "DTYPES", dtypes(),
        "ERROR_UNSUPPORTED", ERROR_UNSUPPORTED, "ERROR_MEMORY", ERROR_MEMORY,
        "DEFAULT_RERECORD_LIMIT", DEFAULT_RERECORD_LIMIT, "EMULATOR", GCD_EMULATOR, "MAX_RANK",
        MAX_RANK, "OUTPUT_FRESH", GCD__OUTPUT__KIND__FRESH, "OUTPUT_INPUT",
        GCD__OUTPUT__KIND__INPUT, "OUTPUT_VIEW_OF_OUTPUT", GCD__OUTPUT__KIND__VIEW_OF_OUTPUT);
    bool added = constants && PyDict_Update(PyModule_GetDict(module), constants) == 0;
    Py_XDECREF(constants);
    return added;
}
