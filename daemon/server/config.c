#include "daemon/server/config.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/system/peers.h"

enum { FEWEST_WORKERS = 2 };

/* Of the two numbers that a cgroup's file may start with. It gives 0 for "max". */
static double number_in(const char *dir, const char *name, int position) {
    char path[PATH_MAX], line[64] = "", *rest;
    FILE *file = paths_join(path, dir, name) ? fopen(path, "re") : NULL;
    bool read = file && fgets(line, sizeof line, file);
    if (file)
        fclose(file);
    double first = strtod(read ? line : "", &rest);
    return position ? strtod(rest, NULL) : first;
}

/* The least quota of a cgroup and those above it, in cores. */
static double least_quota(const char *root, const char *group) {
    char dir[PATH_MAX];
    double least = INFINITY;
    snprintf(dir, sizeof dir, "%s%s", root, group);
    for (; strlen(dir) >= strlen(root); *strrchr(dir, '/') = '\0') {
        double quota = fmax(number_in(dir, "cpu.max", 0), number_in(dir, "cpu.cfs_quota_us", 0));
        double period = fmax(number_in(dir, "cpu.max", 1), number_in(dir, "cpu.cfs_period_us", 0));
        if (quota > 0 && period > 0)
            least = fmin(least, quota / period);
    }
    return least;
}

/* Each line is "NUMBER:CONTROLLERS:PATH", and version 2 names no controllers. */
static double cgroup_quota(void) {
    char line[PATH_MAX];
    double quota = INFINITY;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups && fgets(line, sizeof line, groups)) {
        const char *path = strstr(line, ":/");
        line[strcspn(line, "\n")] = '\0';
        if (path && strstr(line, "::/"))
            quota = fmin(quota, least_quota("/sys/fs/cgroup", path + 1));
        else if (path && (strstr(line, ":cpu:") || strstr(line, ":cpu,")))
            quota = fmin(quota, least_quota("/sys/fs/cgroup/cpu", path + 1));
    }
    if (groups)
        fclose(groups);
    return quota;
}

static Setting default_workers(void) {
    cpu_set_t set;
    double cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : USEFUL_WORKERS;
    double quota = ceil(cgroup_quota());
    return (Setting){"", fmax(FEWEST_WORKERS, fmin(fmin(cores, quota), USEFUL_WORKERS)),
                     quota < cores ? "cgroup quota" : "CPU affinity"};
}

static void settle_places(Config *config) {
    Error error;
    Paths *paths = &config->paths;
    Setting *socket = &config->settings[SETTING_SOCKET],
            *dir = &config->settings[SETTING_CACHE_DIR];
    if (!paths_find(paths, config->hints, &error))
        arena_raise(&config->arena, &error);
    socket->text = paths->socket;
    dir->text = paths->cache_dir;
    if (paths->cache_moved)
        dir->origin = paths->cache_moved;
}

static void read_settings(void *context) {
    Config *config = context;
    Arena *arena = &config->arena;
    Setting *settings = config->settings;
    for (SettingId id = 0; id < DAEMON_SETTINGS; id++)
        if (!settings[id].origin)
            settings[id] = setting_read(arena, id);
    if (!settings[SETTING_WORKERS].text)
        settings[SETTING_WORKERS] = default_workers();
    settle_places(config);
    const char *group = settings[SETTING_GROUP].text;
    config->is_shared = group;
    if (group && !peer_group_named(group, &config->group))
        arena_fail(arena, ERROR_INVALID, "GCD_GROUP: there is no group '%.64s'", group);
    for (SettingId id = 0; id < DAEMON_SETTINGS; id++) {
        Gcd__Setting *shown = config->shown[id] = MESSAGE(arena, setting);
        shown->name = (char *)setting_name(id);
        shown->value = (char *)setting_show(arena, id, settings[id]);
        shown->origin = (char *)settings[id].origin;
    }
}

bool config_read(Config *config, Error *error) {
    return arena_try(&config->arena, read_settings, config, error);
}
