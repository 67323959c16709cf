/* What the files of torch_gcd._native share. _native.pyi describes its functions. */
#pragma once

#include <Python.h>

#include "client/lib/run/replay/replayer.h"
#include "client/python/native/torch_host.h"

typedef struct {
    Device *device;
    Shim *shim;
    int ordinal;
} TorchDevice;

#define DEVICE_CAPSULE "torch_gcd.device"
#define PROGRAM_CAPSULE "torch_gcd.program"
#define REPLAYER_CAPSULE "torch_gcd.replayer"

/* The host of one call. */
typedef struct {
    TorchHost host;
    PyObject *caller; /* a _native.Caller */
    PyThreadState *thread;
} PythonHost;

/* objects.c */

bool native_add_error(PyObject *module);
/* Raises _native.Error, and returns NULL. */
PyObject *native_raise(const Error *error, bool began);
/* Appends a new reference, which may be NULL, and gives it up. On failure the list is cleared. */
void native_append(PyObject **list, PyObject *item);
PyObject *native_list(const int64_t *numbers, size_t count);
/* The receiver of a tensor's capsule must drop it. */
PyObject *native_capsule(const TorchHost *host, const Tensor *tensor);
PyObject *native_operands(const TorchHost *host, const HostCall *call);

/* The other files */

bool native_add_constants(PyObject *module);
PyObject *native_describe(const Program *program);
PyObject *native_describe_inspection(const Gcd__Inspection *inspection);
PyObject *native_export_kernels(PyObject *module, PyObject *args);
PyObject *native_run(PyObject *module, PyObject *args);

/* Host.allocate and Host.library. If they fail, eager's exception is set. */
bool native_allocate(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error);
bool native_library(Host *host, const Gcd__Library *op, HostCall *step, Error *error);

PyObject *native_new_replayer(PyObject *module, PyObject *args);
PyObject *native_replay_counts(PyObject *module, PyObject *args);
/* Host.record_opaque, Host.reserve and Host.weights */
bool native_record_opaque(Host *host, Device *device, uint32_t position, HostCall *call,
                          Error *error);
Workspace *native_reserve(Host *host, size_t bytes);
Weights native_weights(Host *host);
