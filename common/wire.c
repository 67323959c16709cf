#include "common/wire.h"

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

void wire_require_known_fields(Arena *arena, const ProtobufCMessage *message) {
    const ProtobufCMessageDescriptor *descriptor = message->descriptor;
    if (message->n_unknown_fields)
        arena_fail(arena, ERROR_UNSUPPORTED, "field %u of %s is unknown to this version of gcd",
                   message->unknown_fields[0].tag, descriptor->short_name);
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
            wire_require_known_fields(arena, inner[i]);
    }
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
