/* The host of a plain C program: the device's own allocator, and nothing else. */
#pragma once

#include "client/lib/host/host.h"

typedef struct {
    Host base;
    Device *device;
} PlainHost;

PlainHost host_plain(Device *device, void *stream);
