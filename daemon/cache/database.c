#include "daemon/cache/database.h"

#include <string.h>
#include <sys/stat.h>

/* gcd's statements are right for its schema and break no constraint. So if SQLite says otherwise,
 * the file is not what it should be. */
static bool fail(Database *db, int result) {
    int kind = result & 0xff;
    bool damaged = kind == SQLITE_CORRUPT || kind == SQLITE_NOTADB || kind == SQLITE_ERROR ||
                   kind == SQLITE_CONSTRAINT || result == SQLITE_IOERR_SHORT_READ;
    int system = kind == SQLITE_IOERR || kind == SQLITE_CANTOPEN ? sqlite3_system_errno(db->db) : 0;
    if (!db->error.code)
        error_set(&db->error, damaged ? ERROR_INVALID : ERROR_SYSTEM, "%s%s%s",
                  damaged ? sqlite3_errmsg(db->db) : sqlite3_errstr(result), system ? ": " : "",
                  system ? strerror(system) : "");
    return false;
}

bool database_open(Database *db, const char *path, bool create, int patience) {
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX | (create ? SQLITE_OPEN_CREATE : 0);
    struct stat file;
    *db = (Database){0};
    int result = sqlite3_open_v2(path, &db->db, flags, NULL);
    /* A read-only connection would keep later ones of this process from writing. */
    if (result == SQLITE_OK && sqlite3_db_readonly(db->db, "main"))
        result = SQLITE_READONLY;
    if (result == SQLITE_OK && stat(path, &file) != 0)
        result = SQLITE_CANTOPEN;
    if (result != SQLITE_OK) {
        fail(db, result);
        database_close(db);
        return false;
    }
    db->inode = file.st_ino;
    sqlite3_extended_result_codes(db->db, true);
    sqlite3_busy_timeout(db->db, patience);
    return true;
}

void database_close(Database *db) {
    for (size_t i = 0; i < MAX_STATEMENTS; i++)
        sqlite3_finalize(db->prepared[i].statement);
    sqlite3_close(db->db);
    *db = (Database){.error = db->error};
}

bool database_is_current(const Database *db, const char *path) {
    struct stat file;
    return db->db && stat(path, &file) == 0 && file.st_ino == db->inode && file.st_size > 0;
}

static bool is_usable(Database *db) {
    return !db->error.code && (db->db || fail(db, SQLITE_CANTOPEN));
}

static sqlite3_stmt *prepare(Database *db, const char *sql) {
    for (size_t i = 0; i < MAX_STATEMENTS; i++) {
        sqlite3_stmt **statement = &db->prepared[i].statement;
        if (!*statement) {
            int result = sqlite3_prepare_v2(db->db, sql, -1, statement, NULL);
            db->prepared[i].sql = sql;
            return result == SQLITE_OK || fail(db, result) ? *statement : NULL;
        }
        if (db->prepared[i].sql == sql)
            return *statement;
    }
    fail(db, SQLITE_INTERNAL);
    return NULL;
}

static sqlite3_stmt *bind(Database *db, const char *sql, const char *types, va_list args) {
    sqlite3_stmt *statement = is_usable(db) ? prepare(db, sql) : NULL;
    if (!statement)
        return NULL;
    sqlite3_reset(statement);
    int result = SQLITE_OK;
    for (int i = 1; types[i - 1] && result == SQLITE_OK; i++) {
        if (types[i - 1] == 't') {
            result = sqlite3_bind_text(statement, i, va_arg(args, const char *), -1, SQLITE_STATIC);
        } else if (types[i - 1] == 'b') {
            Bytes bytes = va_arg(args, Bytes);
            result = sqlite3_bind_blob64(statement, i, bytes.len ? bytes.data : (uint8_t *)"",
                                         bytes.len, SQLITE_STATIC);
        } else if (types[i - 1] == 'i') {
            result = sqlite3_bind_int64(statement, i, va_arg(args, int64_t));
        } else {
            result = sqlite3_bind_double(statement, i, va_arg(args, double));
        }
    }
    return result == SQLITE_OK || fail(db, result) ? statement : NULL;
}

sqlite3_stmt *database_query(Database *db, const char *sql, const char *types, ...) {
    va_list args;
    va_start(args, types);
    sqlite3_stmt *statement = bind(db, sql, types, args);
    va_end(args);
    return statement;
}

bool database_row(Database *db, sqlite3_stmt *statement) {
    if (!statement || db->error.code)
        return false;
    int result = sqlite3_step(statement);
    return result == SQLITE_ROW || (result != SQLITE_DONE && fail(db, result));
}

bool database_run(Database *db, const char *sql, const char *types, ...) {
    va_list args;
    va_start(args, types);
    sqlite3_stmt *statement = bind(db, sql, types, args);
    va_end(args);
    while (database_row(db, statement))
        continue;
    return !db->error.code;
}

int64_t database_number(Database *db, const char *sql, const char *types, ...) {
    va_list args;
    va_start(args, types);
    sqlite3_stmt *statement = bind(db, sql, types, args);
    va_end(args);
    int64_t number = database_row(db, statement) ? sqlite3_column_int64(statement, 0) : 0;
    sqlite3_reset(statement);
    return number;
}

bool database_execute(Database *db, const char *sql) {
    if (!is_usable(db))
        return false;
    int result = sqlite3_exec(db->db, sql, NULL, NULL, NULL);
    return result == SQLITE_OK || fail(db, result);
}

void database_rest(Database *db) {
    for (size_t i = 0; i < MAX_STATEMENTS && db->prepared[i].statement; i++)
        sqlite3_reset(db->prepared[i].statement);
    db->error.code = ERROR_NONE;
}

/* A value that is missing for want of memory must not pass for a damaged one. */
static const void *present(Database *db, const void *value) {
    if (!value && sqlite3_errcode(db->db) == SQLITE_NOMEM)
        fail(db, SQLITE_NOMEM);
    return value ? value : "";
}

Bytes database_bytes(Database *db, sqlite3_stmt *statement, int column) {
    const void *data = sqlite3_column_blob(statement, column), *safe = present(db, data);
    return (Bytes){data ? (size_t)sqlite3_column_bytes(statement, column) : 0, (uint8_t *)safe};
}

const char *database_text(Database *db, sqlite3_stmt *statement, int column) {
    return present(db, sqlite3_column_text(statement, column));
}
