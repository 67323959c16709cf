#include "common/system/mounts.h"

#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include "common/arena.h"

static const uint32_t FUSE = 0x65735546;
static const uint32_t network_types[] = {
    0x61636673, /* ACFS */
    0x5346414f, /* AFS */
    0x6b414653, /* AFS, the kernel's own */
    0x19830326, /* BeeGFS */
    0x00c36400, /* Ceph */
    0xff534d42, /* CIFS */
    0x73757245, /* Coda */
    0x01161970, /* GFS2 */
    0x47504653, /* GPFS */
    0x0bd00bd0, /* Lustre */
    0x00006969, /* NFS */
    0x7461636f, /* OCFS2 */
    0x20030528, /* OrangeFS */
    0xaad7aaea, /* PanFS */
    0x0000517b, /* SMB */
    0xfe534d42, /* SMB2 */
    0xbeefdead, /* StorNext */
    0x18031977, /* Weka */
};

/* FUSE serves GlusterFS, DAOS, sshfs, object stores and many more, so it is the local ones that are
 * listed: a disk, and the root of a rootless container. */
static bool is_local_fuse(const char *path) {
    struct stat file;
    char device[32], *line = NULL;
    size_t capacity = 0;
    bool is_local = false;
    FILE *mounts = stat(path, &file) == 0 ? fopen("/proc/self/mountinfo", "re") : NULL;
    if (!mounts)
        return false;
    snprintf(device, sizeof device, " %u:%u /", major(file.st_dev), minor(file.st_dev));
    while (!is_local && getline(&line, &capacity, mounts) > 0)
        is_local = strstr(line, device) &&
                   (strstr(line, " - fuseblk") || strstr(line, " - fuse.fuse-overlayfs "));
    free(line);
    fclose(mounts);
    return is_local;
}

bool mounts_is_network(const char *dir) {
    char path[PATH_MAX];
    struct statfs fs;
    snprintf(path, sizeof path, "%s", dir);
    while (statfs(path, &fs) != 0) {
        char *slash = strrchr(path, '/');
        if (!slash || slash == path)
            return false;
        *slash = '\0';
    }
    for (size_t i = 0; i < COUNT_OF(network_types); i++)
        if ((uint32_t)fs.f_type == network_types[i])
            return true;
    return (uint32_t)fs.f_type == FUSE && !is_local_fuse(path);
}
