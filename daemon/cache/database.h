/* One connection to the cache's file, for one thread at a time. It prepares each statement once,
 * and knows it again by its text's address.
 *
 * A failure is remembered, and nothing more runs until database_rest(). So a sequence of
 * statements needs only one check, at its end. */
#pragma once

#include <sqlite3.h>
#include <sys/types.h>

#include "common/wire.h"

enum { MAX_STATEMENTS = 40 };

typedef struct {
    sqlite3 *db; /* NULL if the file is not open */
    ino_t inode;
    Error error; /* ERROR_INVALID says that the file is damaged */
    struct {
        const char *sql;
        sqlite3_stmt *statement;
    } prepared[MAX_STATEMENTS];
} Database;

/* `patience` is the milliseconds that it waits for another connection's lock. */
bool database_open(Database *db, const char *path, bool create, int patience);
/* Keeps the error. */
void database_close(Database *db);
/* Whether it is open, on the file that has this name now. */
bool database_is_current(const Database *db, const char *path);

/* Binds one argument for each letter of `types`: t text, b Bytes, i int64_t, r double. They must
 * outlive the statement's use. NULL on failure, which database_row() passes on. */
sqlite3_stmt *database_query(Database *db, const char *sql, const char *types, ...);
bool database_row(Database *db, sqlite3_stmt *statement);
/* As database_query(), and steps the statement to its end. */
bool database_run(Database *db, const char *sql, const char *types, ...);
/* As database_query(), and gives the first value of its result, or 0. */
int64_t database_number(Database *db, const char *sql, const char *types, ...);
/* Any number of statements, which are not kept. */
bool database_execute(Database *db, const char *sql);
/* Resets every statement, which ends the read that one may have left open, and forgets the error.
 */
void database_rest(Database *db);

/* Valid until the statement's next step. */
Bytes database_bytes(Database *db, sqlite3_stmt *statement, int column);
const char *database_text(Database *db, sqlite3_stmt *statement, int column);
