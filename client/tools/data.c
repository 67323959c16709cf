#include "client/tools/data.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static const char first_line[] = DATA_HEADER;

static const char *take(Data *data, size_t bytes) {
    if (bytes > (size_t)(data->end - data->at))
        arena_fail(data->arena, ERROR_INVALID, "the data ends too early for this graph");
    data->at += bytes;
    return data->at - bytes;
}

Data data_open(Arena *arena, const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        arena_fail(arena, ERROR_SYSTEM, "%s: %s", path, strerror(errno));
    char *bytes = arena_alloc(arena, (size_t)status.st_size + 1, 1);
    FILE *file = fopen(path, "rbe");
    if (!file)
        arena_fail(arena, ERROR_SYSTEM, "%s: %s", path, strerror(errno));
    Data data = {arena, bytes, bytes + fread(bytes, 1, (size_t)status.st_size, file)};
    fclose(file);
    if (strncmp(bytes, first_line, strlen(first_line)) != 0)
        arena_fail(arena, ERROR_INVALID, "%s does not start with the line 'gcd data 1'", path);
    take(&data, strlen(first_line));
    return data;
}

static int64_t next_number(Data *data, int64_t least, int64_t most) {
    int64_t number;
    memcpy(&number, take(data, sizeof number), sizeof number);
    if (number < least || number > most)
        arena_fail(data->arena, ERROR_INVALID,
                   "the data has a dtype, a rank or a size that cannot be");
    return number;
}

Tensor data_next(Data *data) {
    Tensor t = {.dtype = (DType)next_number(data, NO_DTYPE, DTYPE_COUNT - 1)};
    t.rank = (int)next_number(data, 0, t.dtype ? MAX_RANK : 0);
    if (!t.dtype) {
        t.sizes[0] = next_number(data, INT64_MIN, INT64_MAX);
        return t;
    }
    for (int d = 0; d < 2 * t.rank; d++)
        *(d < t.rank ? &t.sizes[d] : &t.strides[d - t.rank]) = next_number(data, 0, INT64_MAX);
    size_t bytes = tensor_span(&t) > data->end - data->at ? SIZE_MAX : tensor_bytes(&t);
    t.memory.data = arena_copy(data->arena, take(data, bytes), bytes);
    return t;
}
