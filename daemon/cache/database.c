#include "daemon/cache/database.h"

#include <stdlib.h>

enum { SCHEMA_VERSION = 1, BUSY_MILLISECONDS = 5000 };

/* docs/formats.md describes this. Large values are apart from `graphs`, whose rows change at each
 * hit. */
static const char schema[] =
    "CREATE TABLE IF NOT EXISTS graphs (key TEXT PRIMARY KEY, target TEXT NOT NULL,"
    "  calls INTEGER NOT NULL, compile_seconds REAL NOT NULL, hits INTEGER NOT NULL,"
    "  last_used INTEGER NOT NULL) WITHOUT ROWID;"
    "CREATE TABLE IF NOT EXISTS artifacts (key TEXT PRIMARY KEY, checksum TEXT NOT NULL,"
    "  artifact BLOB NOT NULL, request BLOB NOT NULL);"
    "CREATE TABLE IF NOT EXISTS kernels (key TEXT PRIMARY KEY, checksum TEXT NOT NULL,"
    "  binary BLOB NOT NULL, source BLOB NOT NULL);"
    "CREATE TABLE IF NOT EXISTS graph_kernels (graph TEXT NOT NULL, position INTEGER NOT NULL,"
    "  kernel TEXT NOT NULL, PRIMARY KEY (graph, position)) WITHOUT ROWID;"
    "CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL)"
    "  WITHOUT ROWID;"
    "PRAGMA user_version = 1;";

static bool execute(Database *database, const char *sql) {
    return sqlite3_exec(database->db, sql, NULL, NULL, NULL) == SQLITE_OK;
}

/* SQLite does not wait for the lock that a change of journal mode needs. */
static bool use_log(Database *database) {
    for (int waited = 0; !execute(database, "PRAGMA journal_mode = WAL"); waited += 10) {
        if (sqlite3_errcode(database->db) != SQLITE_BUSY || waited >= BUSY_MILLISECONDS)
            return false;
        uv_sleep(10);
    }
    return execute(database, "PRAGMA synchronous = NORMAL");
}

static bool set_up(Database *database, Error *error) {
    sqlite3_busy_timeout(database->db, BUSY_MILLISECONDS);
    sqlite3_stmt *query = database_query(database, "PRAGMA user_version", "");
    int version = database_row(query) ? sqlite3_column_int(query, 0) : -1;
    if (version < 0)
        return error_set(error, ERROR_SYSTEM, "%s", sqlite3_errmsg(database->db));
    database_rest(database);
    if (version > SCHEMA_VERSION)
        return error_set(error, ERROR_UNSUPPORTED,
                         "its schema is version %d, and this gcd knows %d", version,
                         SCHEMA_VERSION);
    /* Free pages can be given back to the disk only if the file is made that way. */
    bool ready = (version || execute(database, "PRAGMA auto_vacuum = INCREMENTAL")) &&
                 use_log(database) &&
                 (version || (execute(database, "BEGIN IMMEDIATE") && execute(database, schema) &&
                              execute(database, "COMMIT")));
    return ready || error_set(error, ERROR_SYSTEM, "%s", sqlite3_errmsg(database->db));
}

bool database_open(Database *database, const char *path, Error *error) {
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
    bool open = sqlite3_open_v2(path, &database->db, flags, NULL) == SQLITE_OK
                    ? set_up(database, error)
                    : error_set(error, ERROR_SYSTEM, "%s", sqlite3_errmsg(database->db));
    if (!open)
        database_close(database);
    return open;
}

void database_close(Database *database) {
    for (size_t i = 0; i < MAX_STATEMENTS; i++)
        sqlite3_finalize(database->prepared[i].statement);
    sqlite3_close(database->db);
    *database = (Database){0};
}

static sqlite3_stmt *prepare(Database *database, const char *sql) {
    for (size_t i = 0; database->db && i < MAX_STATEMENTS; i++) {
        sqlite3_stmt **statement = &database->prepared[i].statement;
        if (!*statement && sqlite3_prepare_v2(database->db, sql, -1, statement, NULL) == SQLITE_OK)
            database->prepared[i].sql = sql;
        if (!*statement || database->prepared[i].sql == sql)
            return *statement;
    }
    return NULL;
}

sqlite3_stmt *database_query(Database *database, const char *sql, const char *types, ...) {
    sqlite3_stmt *statement = prepare(database, sql);
    if (!statement)
        return NULL;
    sqlite3_reset(statement);
    va_list args;
    va_start(args, types);
    int result = SQLITE_OK;
    for (int i = 1; types[i - 1] && result == SQLITE_OK; i++) {
        if (types[i - 1] == 't') {
            result = sqlite3_bind_text(statement, i, va_arg(args, const char *), -1, SQLITE_STATIC);
        } else if (types[i - 1] == 'b') {
            Bytes bytes = va_arg(args, Bytes);
            result = sqlite3_bind_blob64(statement, i, bytes.data, bytes.len, SQLITE_STATIC);
        } else if (types[i - 1] == 'i') {
            result = sqlite3_bind_int64(statement, i, va_arg(args, int64_t));
        } else {
            result = sqlite3_bind_double(statement, i, va_arg(args, double));
        }
    }
    va_end(args);
    return result == SQLITE_OK ? statement : NULL;
}

bool database_row(sqlite3_stmt *statement) {
    return statement && sqlite3_step(statement) == SQLITE_ROW;
}

bool database_run(sqlite3_stmt *statement) {
    return statement && sqlite3_step(statement) == SQLITE_DONE;
}

void database_rest(Database *database) {
    for (size_t i = 0; i < MAX_STATEMENTS; i++)
        sqlite3_reset(database->prepared[i].statement);
}

Bytes database_bytes(sqlite3_stmt *statement, int column) {
    uint8_t *data = (uint8_t *)sqlite3_column_blob(statement, column);
    return (Bytes){data ? (size_t)sqlite3_column_bytes(statement, column) : 0,
                   data ? data : (uint8_t *)""};
}

const char *database_text(sqlite3_stmt *statement, int column) {
    const char *text = (const char *)sqlite3_column_text(statement, column);
    return text ? text : "";
}

Key entry_checksum(const Key *key, Bytes contents, const Key *kernels, size_t count) {
    const Bytes parts[] = {{sizeof *key, (uint8_t *)key},
                           contents,
                           {count * sizeof *kernels, (uint8_t *)(count ? kernels : key)}};
    return key_of_bytes(parts, COUNT_OF(parts));
}
