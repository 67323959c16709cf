/* The settings, declared in one table. Each is an environment variable, and a few are also flags of
 * gcdd. A client reads the daemon's too, to notice when the one that answers has other values. */
#pragma once

#include "common/arena.h"

typedef enum {
    SETTING_SOCKET,
    SETTING_CACHE_DIR,
    SETTING_MAX_SIZE,
    SETTING_WORKERS,
    SETTING_IDLE_TIMEOUT,
    SETTING_DEADLINE,
    SETTING_GROUP,
    SETTING_REMOTE,
    SETTING_REMOTE_KEY_FILE,
    SETTING_REMOTE_EXPIRY,
    SETTING_REMOTE_TIMEOUT,
    DAEMON_SETTINGS, /* the rest are a client's */
    SETTING_TIMEOUT = DAEMON_SETTINGS,
    SETTING_AUTOSTART,
    SETTING_DAEMON_USER,
    SETTING_JOB,
    SETTING_RESTORE_DIR,
} SettingId;

enum {
    MAX_WORKERS = 256,
    USEFUL_WORKERS = 16, /* NVRTC gains little past that */
    MAX_JOB = 64,        /* characters of a job's label */
};

typedef struct {
    const char *text;   /* NULL if it has no value */
    double number;      /* bytes, seconds or a count */
    const char *origin; /* such as "default" or "environment" */
} Setting;

const char *setting_name(SettingId id);
/* A variable of the environment; NULL if it is unset or empty. */
const char *setting_variable(const char *name);
/* From the environment, or else the default. Fails the arena on a bad value. */
Setting setting_read(Arena *arena, SettingId id);
/* One spelling for each value, with no password in it. */
const char *setting_show(Arena *arena, SettingId id, Setting setting);
/* Such as "1.5 MiB". */
const char *setting_readable_bytes(Arena *arena, double bytes);
