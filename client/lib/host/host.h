/* What a plan borrows from the program that it runs in: memory, and ops that it has no kernel for.
 */
#pragma once

#include "client/lib/device/device.h"
#include "client/lib/host/tensor.h"

/* The host gives each result its memory: aligned, and at the strides that the result already has.
 */
typedef struct {
    Tensor *operands, *results;
    int64_t *scalars;
    size_t operand_count, result_count, scalar_count;
} HostCall;

/* Memory that outlasts the call, for CUDA graphs that run on the host's stream. */
typedef struct Workspace Workspace;
struct Workspace {
    char *data;
    void (*free)(Workspace *workspace);
    /* These may be NULL. A capture happens between them, in which the host's library is to use this
     * stream, and to take its memory from a pool that lasts as long as the workspace. `enter`
     * sets no error if it only wants a later time. */
    bool (*enter)(Workspace *workspace, void *stream, Error *error);
    void (*leave)(Workspace *workspace);
};

/* How a token is laid out. */
typedef struct {
    int32_t dtype; /* the host's own number for it */
    int rank;
    int64_t sizes[MAX_RANK], strides[MAX_RANK];
    size_t bytes; /* 0 if what it holds does not matter */
    bool is_on_device;
} Token;

/* What the host knows of the static inputs that it has been passing. */
typedef struct {
    int moved;   /* the position of one that has been replaced or has moved, or -1 */
    size_t sets; /* how many modules' weights the program is serving; 0 if it is not known */
} Weights;

typedef struct Host Host;
struct Host {
    void *stream;
    bool (*allocate)(Host *host, DType dtype, int64_t elements, Memory *memory, Error *error);
    void (*release)(Host *host, Memory memory);
    Workspace *(*reserve)(Host *host, size_t bytes); /* NULL if there is no room */
    /* These are NULL outside PyTorch. On failure they leave no result to release. The first makes
     * the tensor behind `handle`, which it consumes, the memory of `result`: by a copy if it is not
     * laid out so. */
    bool (*adopt)(Host *host, void *handle, Tensor *result, Error *error);
    bool (*library)(Host *host, const Gcd__Library *op, HostCall *call, Error *error);
    /* It is called outside the device's context, which is the user's to see and to change. */
    bool (*opaque)(Host *host, uint32_t position, HostCall *call, Error *error);
    /* Puts the work of a step that has no results into the device's capture. */
    bool (*record_opaque)(Host *host, Device *device, uint32_t position, HostCall *call,
                          Error *error);
    /* It fills a token that starts as zeros. False if it is not plain memory. */
    bool (*inspect_token)(Host *host, void *handle, Token *token, void **data);
    /* Over the memory's data if it has any, and otherwise a new one, whose data is NULL if it has
     * no bytes. */
    bool (*make_token)(Host *host, const Token *token, Memory *memory, Error *error);
    /* Gives the tensor a handle of its own, which keeps all of its allocation alive. NULL unless
     * backward alone will see what this call saves. */
    bool (*part)(Host *host, const Tensor *tensor, Memory *memory, Error *error);
    Weights (*weights)(Host *host);
    /* Stands for the settings that its library heeds. 0 if library steps cannot be captured. */
    uint64_t library_settings;
    bool is_recording; /* the steps are going into one of gcd's CUDA graphs */
};
