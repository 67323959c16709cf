/* The cache's tables, which docs/formats.md describes. */
#pragma once

#include "daemon/cache/database.h"

/* Brings a new or an older file up to date. One from a later release is refused unchanged. */
bool schema_upgrade(Database *db, int patience);
/* Fails the connection unless the file has just this release's schema. */
bool schema_check(Database *db);
