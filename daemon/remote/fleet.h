/* The second tier: entries that the daemons of many machines share on a Redis or Valkey server.
 * They are signed with a key that only those daemons have, so the server need not be trusted.
 *
 * A daemon that misses takes a lease on the key, and the others wait for its entry. The lease only
 * saves work: whatever goes wrong with it or the server, the daemon compiles the graph itself.
 *
 * All but fleet_seal() are for the loop's thread, and accept a NULL fleet or claim. */
#pragma once

#include <uv.h>

#include "daemon/cache/cache.h"

typedef struct Fleet Fleet;
typedef struct Claim Claim;

/* It connects later. NULL if the settings or the key are wrong. */
Fleet *fleet_open(uv_loop_t *loop, Cache *cache, const Setting settings[DAEMON_SETTINGS],
                  Error *error);
bool fleet_busy(const Fleet *fleet);
/* It must not be busy. */
void fleet_close(Fleet *fleet);
/* Call it a few times a second. Unless `patient`, nobody waits for another daemon's lease. */
void fleet_tick(Fleet *fleet, bool patient);

/* Later, `answer` gets the entry, which lasts until the claim is settled, or NULL if the graph is
 * this daemon's to compile. Without a claim there will be no answer. */
Claim *fleet_ask(Fleet *fleet, const Key *key,
                 void (*answer)(void *context, const CacheEntry *found), void *context);
Bytes fleet_seal(const Fleet *fleet, Arena *arena, const CacheEntry *entry);
/* Publishes the entry, unless `sealed` is empty, and frees the claim. It takes over the memory of
 * the arena in which the bytes lie. */
void fleet_settle(Claim *claim, Arena *arena, Bytes sealed);
