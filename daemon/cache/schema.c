#include "daemon/cache/schema.h"

#include <stdio.h>
#include <uv.h>

/* Migration n takes a file from version n to n + 1. One that has been released never changes. A
 * daemon of an earlier release may still have the file open, so its tables keep their columns. */
static const char *const migrations[] = {
    /* Large values are apart from `graphs`, whose rows change at each hit. */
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
    "  WITHOUT ROWID;",

    "CREATE INDEX IF NOT EXISTS graphs_by_use ON graphs (last_used);"
    "CREATE INDEX IF NOT EXISTS graph_kernels_by_kernel ON graph_kernels (kernel);"
    "CREATE TABLE IF NOT EXISTS requesters (graph TEXT NOT NULL, user INTEGER NOT NULL,"
    "  last_missed REAL NOT NULL, PRIMARY KEY (graph, user)) WITHOUT ROWID;"
    "CREATE TABLE IF NOT EXISTS jobs (user INTEGER NOT NULL, name TEXT NOT NULL,"
    "  hits INTEGER NOT NULL, joined INTEGER NOT NULL, misses INTEGER NOT NULL,"
    "  failures INTEGER NOT NULL, last_used REAL NOT NULL, PRIMARY KEY (user, name))"
    "  WITHOUT ROWID;",
};

/* Tables that an earlier release can ignore come without a new version, so that it can go on
 * sharing the file. */
static const char additions[] =
    "CREATE TABLE IF NOT EXISTS losses (key TEXT NOT NULL, cause TEXT NOT NULL);"
    "CREATE TABLE IF NOT EXISTS descriptions (key TEXT PRIMARY KEY, checksum TEXT NOT NULL)"
    "  WITHOUT ROWID";

enum { LATEST = COUNT_OF(migrations) };

static int read_version(Database *db, int oldest) {
    int version = (int)database_number(db, "PRAGMA user_version", "");
    if (db->error.code || (version >= oldest && version <= LATEST))
        return version;
    if (version > LATEST) /* closing it would otherwise move its log into it */
        sqlite3_db_config(db->db, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    error_set(&db->error, version < 0 ? ERROR_INVALID : ERROR_UNSUPPORTED,
              "its schema is version %d, and this gcd knows %d", version, LATEST);
    return version;
}

bool schema_check(Database *db) {
    read_version(db, LATEST);
    return !db->error.code;
}

/* SQLite does not wait for the lock that a change of journal mode needs. */
static bool use_log(Database *db, int patience) {
    for (int waited = 0; !database_execute(db, "PRAGMA journal_mode = WAL"); waited += 10) {
        if ((sqlite3_errcode(db->db) & 0xff) != SQLITE_BUSY || waited >= patience)
            return false;
        database_rest(db);
        uv_sleep(10);
    }
    return database_execute(db, "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF");
}

static bool migrate(Database *db) {
    char stamp[48];
    snprintf(stamp, sizeof stamp, "PRAGMA user_version = %d", LATEST);
    database_execute(db, "BEGIN IMMEDIATE");
    for (int version = read_version(db, 0); !db->error.code && version < LATEST; version++)
        database_execute(db, migrations[version]);
    return database_execute(db, stamp) && database_execute(db, "COMMIT");
}

bool schema_upgrade(Database *db, int patience) {
    int version = read_version(db, 0);
    /* Free pages can be given back to the disk only if the file is made that way. */
    return !db->error.code &&
           (version || database_execute(db, "PRAGMA auto_vacuum = INCREMENTAL")) &&
           use_log(db, patience) && (version == LATEST || migrate(db)) &&
           database_execute(db, additions);
}
