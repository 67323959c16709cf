#include "common/wire.h"

#include <string.h>

void *wire_new(Arena *arena, const ProtobufCMessageDescriptor *descriptor) {
    void *message = arena_alloc(arena, 1, descriptor->sizeof_message);
    protobuf_c_message_init(descriptor, message);
    return message;
}

static void *allocate(void *arena, size_t size) {
    return arena_alloc(arena, 1, size);
}

static void keep(void *arena, void *memory) {
    (void)arena, (void)memory;
}

void *wire_unpack(Arena *arena, const ProtobufCMessageDescriptor *descriptor, Bytes bytes) {
    ProtobufCAllocator allocator = {allocate, keep, arena};
    void *message = protobuf_c_message_unpack(descriptor, &allocator, bytes.len, bytes.data);
    if (!message)
        arena_fail(arena, ERROR_INVALID, "%zu bytes are not a valid %s message", bytes.len,
                   descriptor->short_name);
    return message;
}

Bytes wire_pack_after(Arena *arena, const ProtobufCMessage *message, size_t header) {
    size_t size = protobuf_c_message_get_packed_size(message);
    Bytes bytes = {header + size, arena_alloc(arena, header + size, 1)};
    protobuf_c_message_pack(message, bytes.data + header);
    return bytes;
}

Bytes wire_pack(Arena *arena, const ProtobufCMessage *message) {
    return wire_pack_after(arena, message, 0);
}

/* Visits the message, and then those inside it. */
static void walk(ProtobufCMessage *message, void (*visit)(void *, ProtobufCMessage *),
                 void *context) {
    visit(context, message);
    const ProtobufCMessageDescriptor *descriptor = message->descriptor;
    for (unsigned f = 0; f < descriptor->n_fields; f++) {
        const ProtobufCFieldDescriptor *field = &descriptor->fields[f];
        if (field->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        const void *quantifier = (const char *)message + field->quantifier_offset;
        ProtobufCMessage *const *inner = (const void *)((const char *)message + field->offset);
        size_t count = *inner != NULL;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(const size_t *)quantifier;
            inner = (const void *)*inner;
        } else if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) {
            count = count && *(const uint32_t *)quantifier == field->id;
        }
        for (size_t i = 0; inner && i < count; i++)
            walk(inner[i], visit, context);
    }
}

static void refuse_unknown_fields(void *arena, ProtobufCMessage *message) {
    if (message->n_unknown_fields)
        arena_fail(arena, ERROR_UNSUPPORTED, "field %u of %s is unknown to this version of gcd",
                   message->unknown_fields[0].tag, message->descriptor->short_name);
}

void wire_require_known_fields(Arena *arena, const ProtobufCMessage *message) {
    walk((ProtobufCMessage *)message, refuse_unknown_fields, arena);
}

typedef struct {
    Arena *arena;
    const char *message, *field;
    bool was_set;
} Omission;

/* A message is packed by its descriptor, so it is given one without the field. */
static void omit(void *context, ProtobufCMessage *message) {
    Omission *o = context;
    const ProtobufCMessageDescriptor *whole = message->descriptor;
    if (strcmp(whole->short_name, o->message) != 0)
        return;
    ProtobufCMessageDescriptor *narrow = arena_copy(o->arena, whole, sizeof *whole);
    ProtobufCFieldDescriptor *kept = NEW_ARRAY(o->arena, ProtobufCFieldDescriptor, whole->n_fields);
    narrow->fields = kept;
    narrow->n_fields = 0;
    for (unsigned f = 0; f < whole->n_fields; f++)
        if (strcmp(whole->fields[f].name, o->field) != 0)
            kept[narrow->n_fields++] = whole->fields[f];
    size_t size = protobuf_c_message_get_packed_size(message);
    message->descriptor = narrow;
    o->was_set |= protobuf_c_message_get_packed_size(message) != size;
}

void *wire_without(Arena *arena, const ProtobufCMessage *message, const char *fields,
                   const char **omitted) {
    ProtobufCMessage *copy = wire_unpack(arena, message->descriptor, wire_pack(arena, message));
    *omitted = NULL;
    for (char *rest = arena_format(arena, "%s", fields); rest && *rest;) {
        Omission o = {arena, strsep(&rest, ".")};
        o.field = strsep(&rest, " ");
        walk(copy, omit, &o);
        if (o.was_set)
            *omitted = arena_format(arena, "%s.%s", o.message, o.field);
    }
    return wire_unpack(arena, message->descriptor, wire_pack(arena, copy));
}

Bytes wire_frame(Arena *arena, const ProtobufCMessage *message) {
    Bytes frame = wire_pack_after(arena, message, FRAME_HEADER);
    size_t length = frame.len - FRAME_HEADER;
    if (length > MAX_FRAME)
        arena_fail(arena, ERROR_UNSUPPORTED, "a message of %zu bytes passes the limit of %d",
                   length, MAX_FRAME);
    wire_set_frame_length(frame.data, length);
    return frame;
}

void wire_set_frame_length(uint8_t header[FRAME_HEADER], size_t length) {
    for (int i = 0; i < FRAME_HEADER; i++)
        header[i] = (uint8_t)(length >> (8 * i));
}

uint32_t wire_frame_length(const uint8_t header[FRAME_HEADER]) {
    uint32_t length = 0;
    for (int i = 0; i < FRAME_HEADER; i++)
        length |= (uint32_t)header[i] << (8 * i);
    return length;
}
