#include "common/settings.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/text.h"

typedef enum { WORDS, PATH, URL, BYTES, SECONDS, COUNT } Kind;

static const double LONGEST = 1e9, SHORTEST = 1e-9; /* seconds */

static const struct {
    const char *name;
    Kind kind;
    const char *fallback;
    double min, max;
    const char *expected;
} table[] = {
    [SETTING_SOCKET] = {"GCD_SOCKET", PATH},
    [SETTING_CACHE_DIR] = {"GCD_CACHE_DIR", PATH},
    [SETTING_MAX_SIZE] = {"GCD_MAX_SIZE", BYTES, "5 GiB", 1e6, 1e18,
                          "a size of 1M or more, such as 500M or 5 GiB"},
    [SETTING_WORKERS] = {"GCD_WORKERS", COUNT, NULL, 1, MAX_WORKERS, "an integer from 1 to 256"},
    [SETTING_IDLE_TIMEOUT] = {"GCD_IDLE_TIMEOUT", SECONDS, "0", 0, INFINITY,
                              "a number of seconds, or 0 for never"},
    [SETTING_DEADLINE] = {"GCD_DEADLINE", SECONDS, "300", SHORTEST, INFINITY,
                          "a positive number of seconds"},
    [SETTING_GROUP] = {"GCD_GROUP", WORDS},
    [SETTING_REMOTE] = {"GCD_REMOTE", URL},
    [SETTING_REMOTE_KEY_FILE] = {"GCD_REMOTE_KEY_FILE", PATH},
    [SETTING_REMOTE_EXPIRY] = {"GCD_REMOTE_EXPIRY", COUNT, "2592000", 1, LONGEST,
                               "a positive whole number of seconds"},
    [SETTING_REMOTE_TIMEOUT] = {"GCD_REMOTE_TIMEOUT", SECONDS, "2", 1e-3, 3600,
                                "a number of seconds from 0.001 to 3600"},
    [SETTING_TIMEOUT] = {"GCD_TIMEOUT", SECONDS, "600", SHORTEST, INFINITY,
                         "a positive number of seconds"},
    [SETTING_AUTOSTART] = {"GCD_AUTOSTART", COUNT, "1", 0, 1, "0 or 1"},
    [SETTING_DAEMON_USER] = {"GCD_DAEMON_USER", WORDS},
    [SETTING_JOB] = {"GCD_JOB", WORDS},
    [SETTING_RESTORE_DIR] = {"GCD_RESTORE_DIR", PATH},
};

const char *setting_name(SettingId id) {
    return table[id].name;
}

const char *setting_variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* "M" and "MB" are 10^6, "Mi" and "MiB" 2^20. */
static double read_unit(char **at) {
    static const char prefixes[] = "kmgt";
    *at += strspn(*at, " ");
    const char *prefix = **at ? strchr(prefixes, tolower((unsigned char)**at)) : NULL;
    *at += prefix != NULL;
    bool binary = prefix && tolower((unsigned char)**at) == 'i';
    *at += binary;
    *at += tolower((unsigned char)**at) == 'b';
    return prefix ? pow(binary ? 1024 : 1000, (double)(prefix - prefixes + 1)) : 1;
}

Setting setting_read(Arena *arena, SettingId id) {
    const char *given = setting_variable(table[id].name);
    Setting setting = {given ? given : table[id].fallback, 0, given ? "environment" : "default"};
    Kind kind = table[id].kind;
    char *end, cwd[4096];
    if (given && kind == PATH && given[0] != '/' && getcwd(cwd, sizeof cwd))
        setting.text = arena_format(arena, "%s/%s", cwd, given);
    if (!setting.text || !table[id].expected)
        return setting;
    double number = text_read_real(setting.text, &end);
    bool has_digits = end != setting.text;
    setting.number = kind == BYTES ? floor(number * read_unit(&end)) : number;
    if (!has_digits || end[strspn(end, " \t\r\n")] || (kind == COUNT && number != floor(number)) ||
        !(setting.number >= table[id].min && setting.number <= table[id].max))
        arena_fail(arena, ERROR_INVALID, "%s must be %s, not '%.40s'", table[id].name,
                   table[id].expected, setting.text);
    return setting;
}

const char *setting_readable_bytes(Arena *arena, double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1024;
    return arena_format(arena, "%.*f %s", unit > 0, bytes, units[unit]);
}

const char *setting_show(Arena *arena, SettingId id, Setting setting) {
    if (table[id].expected) {
        Text text = text_new(arena);
        if (setting.number == floor(setting.number))
            text_add(&text, "%.0f", setting.number);
        else
            text_add_real(&text, setting.number);
        return text.data;
    }
    const char *host = setting.text && table[id].kind == URL ? strrchr(setting.text, '@') : NULL;
    return host ? arena_format(arena, "redis://***%s", host) : setting.text ? setting.text : "";
}
