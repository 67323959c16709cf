/* The replies that several kinds of request end in. */
#pragma once

#include "daemon/server/connection.h"

/* In the connection's arena, which it may fail. */
Reply *reply_new(Connection *connection, Gcd__Reply__KindCase kind);
/* `uncached` says why the entry could not be stored, or is "". */
void reply_send_compiled(Connection *connection, const CacheEntry *entry,
                         Gcd__Compiled__Source source, const char *uncached);
/* With no field that the request's client does not know. Fails the arena if it needs one. */
Bytes reply_pack_artifact(Arena *arena, const Gcd__Compile *compile, const Artifact *artifact);
/* By its key, into the connection's arena, which it may fail. */
bool reply_find_entry(Connection *connection, CacheEntry *entry);
