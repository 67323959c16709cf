/* The messages of proto/ under short names, and their way into and out of bytes. */
#pragma once

#include <stdint.h>

#include "common/arena.h"
#include "proto/artifact.pb-c.h"
#include "proto/graph.pb-c.h"
#include "proto/protocol.pb-c.h"
#include "proto/record.pb-c.h"

enum {
    PROTOCOL_VERSION = 1,
    FRAME_HEADER = 4,
    MAX_FRAME = 256 << 20,
    ALIGNMENT = 16,         /* bytes; what Parameter.aligned promises */
    NARROW_LIMIT = 1 << 30, /* the largest extent that kernels index in 32 bits */
    FEW_ROWS = 16,          /* up to which products and attention have kernels of their own */
    MAX_TENSOR_MAPS = 12,   /* of one launch */
    MAX_PARAMETERS = 512,   /* of one kernel: 4 KiB */
    MAX_TABLE_WORDS = 4000, /* in the table of a launch with several parts: under 32 KiB */
};

typedef Gcd__Graph Graph;
typedef Gcd__Symbol Symbol;
typedef Gcd__SizeExpr SizeExpr;
typedef Gcd__Type Type;
typedef Gcd__Item Item;
typedef Gcd__Arg Arg;
typedef Gcd__Input Input;
typedef Gcd__Call Call;
typedef Gcd__Artifact Artifact;
typedef Gcd__Plan Plan;
typedef Gcd__Step Step;
typedef Gcd__View View;
typedef Gcd__Output Output;
typedef Gcd__Options Options;
typedef Gcd__Request Request;
typedef Gcd__Reply Reply;
typedef ProtobufCBinaryData Bytes;

/* MESSAGE(arena, graph) is an empty Gcd__Graph. */
#define MESSAGE(arena, name) wire_new(arena, &gcd__##name##__descriptor)
#define UNPACK(arena, name, bytes) wire_unpack(arena, &gcd__##name##__descriptor, bytes)
/* Appends to a repeated field. */
#define ADD(arena, message, field, item) APPEND(arena, (message)->field, (message)->n_##field, item)

void *wire_new(Arena *arena, const ProtobufCMessageDescriptor *descriptor);
/* Fails the arena if the bytes are not such a message. */
void *wire_unpack(Arena *arena, const ProtobufCMessageDescriptor *descriptor, Bytes bytes);
static inline Bytes wire_copy(Arena *arena, Bytes bytes) {
    return (Bytes){bytes.len, arena_copy(arena, bytes.data, bytes.len)};
}
Bytes wire_pack(Arena *arena, const ProtobufCMessage *message);
/* Leaves `header` bytes free in front of the message. */
Bytes wire_pack_after(Arena *arena, const ProtobufCMessage *message, size_t header);
/* Fails the arena if the message, or one inside it, has a field that this build does not know. */
void wire_require_known_fields(Arena *arena, const ProtobufCMessage *message);
/* A copy that lacks these fields, as in "Graph.tf32 Matmul.tf32", at any depth. `omitted` names one
 * of them that was set, or is NULL. */
void *wire_without(Arena *arena, const ProtobufCMessage *message, const char *fields,
                   const char **omitted);

/* Whether it is of a kind that carries a Compile. */
static inline bool wire_has_graph(const Request *request) {
    Gcd__Request__KindCase kind = request->kind_case;
    return kind == GCD__REQUEST__KIND_COMPILE || kind == GCD__REQUEST__KIND_PLAN ||
           kind == GCD__REQUEST__KIND_INSPECT || kind == GCD__REQUEST__KIND_DUMP;
}

/* The message behind its length. */
Bytes wire_frame(Arena *arena, const ProtobufCMessage *message);
uint32_t wire_frame_length(const uint8_t header[FRAME_HEADER]);
void wire_set_frame_length(uint8_t header[FRAME_HEADER], size_t length);
