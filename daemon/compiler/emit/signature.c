/* Puts a kernel's statements into a function that can be launched. */
#include "daemon/compiler/emit/emitter.h"

static const char *pointer_type(Arena *arena, const KernelBuffer *buffer) {
    return arena_format(arena, "%s%s *", buffer->written ? "" : "const ",
                        spell_stored_type(buffer->node->dtype));
}

static void add_name(Text *text, const Kernel *kernel) {
    text_add(text, "KERNEL(%d", kernel->threads);
    if (kernel->resident)
        text_add(text, ", %d", kernel->resident);
    text_add(text, ") %s(", kernel->name);
}

/* A restricted pointer lets NVRTC take memory for constant, and load it ahead of a wait. */
static void add_parameters(Text *text, const Kernel *kernel) {
    EACH (buffer, kernel->buffers)
        text_add(text, "%s\n    %s%sp%zu", buffer_at ? "," : "", pointer_type(text->arena, buffer),
                 kernel->overlaps ? "" : "__restrict__ ", buffer_at);
    for (size_t i = 0; i < kernel->integers.count; i++)
        text_add(text, ",\n    i64 n%zu", i);
    for (size_t i = 0; i < kernel->maps.count; i++)
        text_add(text, ",\n    IN_PLACE(TensorMap) m%zu", i);
}

static void add_table_kernel(Text *text, const Kernel *kernel, int capacity) {
    size_t words = 1 + kernel->buffers.count + kernel->integers.count;
    text_add(text, "typedef Table<%d, %zu> Parts;\n\n", capacity, words);
    add_name(text, kernel);
    text_put(text, "IN_PLACE(Parts) parts) {\n");
    text_put(
        text,
        "    const int i = parts.find(blockIdx.x);\n    run_part(blockIdx.x - parts.rows[i][0]");
    for (size_t w = 1; w < words; w++) {
        const char *type = w > kernel->buffers.count
                               ? "i64"
                               : pointer_type(text->arena, kernel->buffers.at[w - 1]);
        text_add(text, ",\n        (%s)parts.rows[i][%zu]", type, w);
    }
    text_put(text, ");\n}\n");
}

const char *kernel_source(Arena *arena, const Kernel *kernel, int capacity) {
    Text text = text_new(arena);
    for (size_t i = 0; i < COUNT_OF(kernel->headers) && kernel->headers[i]; i++)
        text_add(&text, "#include \"%s\"\n", kernel->headers[i]);
    if (capacity)
        text_put(&text, "DEVICE void run_part(\n    unsigned number,");
    else
        add_name(&text, kernel);
    add_parameters(&text, kernel);
    text_add(&text, ") {\n    typedef %s index;\n    const index block = %s;\n%s}\n",
             kernel->wide ? "i64" : "i32", capacity ? "number" : "blockIdx.x", kernel->statements);
    if (capacity)
        add_table_kernel(&text, kernel, capacity);
    text_add(&text, "EXPORT(%s)\n", kernel->name);
    return text.data;
}
