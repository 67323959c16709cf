/* What the files of the cache share: connections, statements and the schema. */
#pragma once

#include <sqlite3.h>
#include <uv.h>

#include "daemon/cache/cache.h"

enum { MAX_STATEMENTS = 24, MAX_PENDING_HITS = 1024 };

/* One thread at a time. It prepares each statement once, and knows it again by its text's address.
 */
typedef struct {
    sqlite3 *db; /* NULL if the file could not be opened */
    struct {
        const char *sql;
        sqlite3_stmt *statement;
    } prepared[MAX_STATEMENTS];
} Database;

typedef struct {
    int64_t counts[COUNTER_COUNT];
    Key hits[MAX_PENDING_HITS];
    size_t hit_count;
} Pending;

struct Cache {
    char *path;
    Database reader, writer;
    uv_mutex_t writing; /* over `writer` and `warned` */
    bool warned;
    uv_mutex_t counting; /* over `pending` */
    Pending pending;
};

/* Creates the schema in a new file, and refuses one from a later release without changing it. */
bool database_open(Database *database, const char *path, Error *error);
void database_close(Database *database);

/* Binds one argument for each letter of `types`: t text, b Bytes, i int64_t, r double. They must
 * outlive the statement's use. NULL on failure, which the functions below pass on. */
sqlite3_stmt *database_query(Database *database, const char *sql, const char *types, ...);
bool database_row(sqlite3_stmt *statement);
/* Steps a statement to its end. */
bool database_run(sqlite3_stmt *statement);
/* Resets every statement, which ends the read that one of them may have left open. */
void database_rest(Database *database);
/* Valid until the statement's next step. */
Bytes database_bytes(sqlite3_stmt *statement, int column);
const char *database_text(sqlite3_stmt *statement, int column);

/* Ties an entry's contents to its key. */
Key entry_checksum(const Key *key, Bytes contents, const Key *kernels, size_t count);
