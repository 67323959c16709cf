#include "client/lib/device/cuda/libraries.h"

#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>

#include "common/system/paths.h"

/* `folder` is empty, or ends with a slash. */
static void *open_in(const char *folder, const char *const *names, int flags) {
    void *library = NULL;
    char path[PATH_MAX];
    for (; !library && *names; names++)
        if (snprintf(path, sizeof path, "%s%s", folder, *names) < (int)sizeof path)
            library = dlopen(path, RTLD_NOW | flags);
    return library;
}

static void *open_near_nvrtc(const char *wheel, const char *const *names) {
    Paths paths;
    Error ignored;
    char beside[PATH_MAX + 1], in_wheel[PATH_MAX + 64];
    if (!paths_find(&paths, (PathHints){0}, &ignored) || !paths.nvrtc[0])
        return NULL;
    snprintf(beside, sizeof beside, "%s/", dirname(paths.nvrtc));
    snprintf(in_wheel, sizeof in_wheel, "%s../../%.32s/lib/", beside, wheel);
    void *library = open_in(beside, names, 0);
    return library ? library : open_in(in_wheel, names, 0);
}

void *libraries_open(const char *wheel, const char *const *names) {
    void *library = open_in("", names, RTLD_NOLOAD);
    library = library ? library : open_near_nvrtc(wheel, names);
    return library ? library : open_in("", names, 0);
}
