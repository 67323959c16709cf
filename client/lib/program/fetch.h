/* Getting a variant from the daemon, or from what an export has stored. */
#pragma once

#include "client/lib/program/variant.h"

/* Without a device it is only compiled. */
Variant *fetch_variant(const VariantRequest *request, Device *device, Error *error);
