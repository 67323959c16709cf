#include "client/lib/export/safetensors.h"

#include <string.h>

static const char *const dtype_names[DTYPE_COUNT] = {
    [BOOL] = "BOOL", [U8] = "U8",   [I8] = "I8",        [I16] = "I16",
    [I32] = "I32",   [I64] = "I64", [F16] = "F16",      [BF16] = "BF16",
    [F32] = "F32",   [F64] = "F64", [E4M3] = "F8_E4M3", [E5M2] = "F8_E5M2",
};

Safetensors safetensors_open(Folder *folder, Bytes file) {
    uint64_t length = 0;
    if (file.len > sizeof length)
        memcpy(&length, file.data, sizeof length);
    if (!length || length > file.len - sizeof length)
        arena_fail(&folder->arena, ERROR_INVALID, "it is not a whole safetensors file");
    Bytes header = {length, file.data + sizeof length};
    return (Safetensors){folder,
                         folder_parse(folder, header),
                         {file.len - sizeof length - length, header.data + length}};
}

static DType read_dtype(Arena *arena, const char *name, const char *word) {
    for (DType dtype = BOOL; dtype < DTYPE_COUNT; dtype++)
        if (dtype_names[dtype] && !strcmp(dtype_names[dtype], word))
            return dtype;
    arena_fail(arena, ERROR_UNSUPPORTED, "'%s' has the dtype %.16s", name, word);
}

Tensor safetensors_find(const Safetensors *file, const char *name) {
    Arena *arena = &file->folder->arena;
    json_t *entry = json_object_get(file->header, name), *shape;
    const char *dtype;
    json_int_t start, end;
    if (!entry)
        return (Tensor){0};
    folder_unpack(file->folder, entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape,
                  "data_offsets", &start, &end);
    if (!json_is_array(shape) || json_array_size(shape) > MAX_RANK)
        arena_fail(arena, ERROR_INVALID, "the shape of '%s' is no list of up to %d sizes", name,
                   MAX_RANK);
    Tensor t = {.dtype = read_dtype(arena, name, dtype), (int)json_array_size(shape)};
    int64_t count = 1, bytes;
    bool fits = 0 <= start && start <= end && (uint64_t)end <= file->data.len;
    for (int d = t.rank - 1; d >= 0; d--) {
        json_int_t size;
        folder_unpack(file->folder, json_array_get(shape, (size_t)d), "I", &size);
        t.sizes[d] = size;
        t.strides[d] = count;
        fits = fits && size >= 0 && !__builtin_mul_overflow(count, size, &count);
    }
    if (!fits || __builtin_mul_overflow(count, dtype_info(t.dtype)->bytes, &bytes) ||
        bytes != end - start)
        arena_fail(arena, ERROR_INVALID, "the data of '%s' is cut short, or does not fit its shape",
                   name);
    t.memory.data = file->data.data + start;
    return t;
}
