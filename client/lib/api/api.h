/* What the files behind gcd.h share. */
#pragma once

#include "client/include/gcd.h"
#include "client/lib/run/replay/replayer.h"

/* This thread's last error. */
Error *api_error(void);
/* GCD_OK, or else the last error's code. */
gcd_status api_status(bool done);
/* The graph in text form, which the caller frees. NULL on failure. */
char *api_graph_text(const gcd_graph *graph, size_t *length);
/* Readies a program for gcd.h's runs. Its static inputs are its parameters. */
bool api_add_replayer(Program *program, ReplayMode mode);
