/* The limits that a process hands down to a daemon that it starts, and that a daemon cannot lift.
 *
 * Each is a number that is higher where there is more room, up to a value that is enough. They are
 * listed from the most harmful to the least. The list goes over the socket, so add at its end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* In the environment of a daemon that a client has started, and no person or service manager. */
#define STARTED_BY_CLIENT "GCD_STARTED_BY_CLIENT"

enum { CEILINGS = 10 };

typedef struct {
    uint64_t at[CEILINGS];
} Ceilings;

typedef enum { CEILINGS_IN_FORCE, CEILINGS_WHEN_LIFTED } CeilingsKind;

/* `deadline` is GCD_DEADLINE. */
Ceilings ceilings_read(CeilingsKind kind, double deadline);
/* Raises this process's soft limits to the hard ones. */
void ceilings_lift(void);
/* The first that differs decides, so no two processes each have more room than the other. */
bool ceilings_are_below(const Ceilings *own, const uint64_t *others, size_t count);
