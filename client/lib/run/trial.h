/* Timing a choice's alternatives, on memory that no caller sees. */
#pragma once

#include "client/lib/program/variant.h"

/* Fills in each one's seconds, or infinity if it cannot run. The variant is loaded. */
void trial_run(Device *device, const Variant *variant, const Gcd__Choice *choice, double *seconds);
