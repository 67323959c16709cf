#include "client/lib/export/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHECKSUM_BYTES = 16 };

/* Debian's static Jansson refers to stdin in a way that only a program may, in json_loadf(), which
 * is never called. So libgcd is linked with this in its place. */
FILE *unused_stdin __asm__("__wrap_stdin");

bool folder_try(Folder *folder, void (*body)(void *context), void *context, Error *error) {
    folder->reading = NULL;
    if (arena_try(&folder->arena, body, context, error))
        return true;
    return folder->reading && error_wrap(error, "%s", folder->reading);
}

void folder_unmap(Folder *folder) {
    for (size_t i = 0; i < folder->maps.count; i++)
        if (folder->maps.at[i].len)
            munmap(folder->maps.at[i].data, folder->maps.at[i].len);
    folder->maps.count = 0;
}

void folder_close(Folder *folder) {
    folder_unmap(folder);
    EACH (document, folder->documents)
        json_decref(document);
    arena_free(&folder->arena);
}

void folder_blame(Folder *folder, const char *name) {
    folder->reading =
        folder->path ? arena_format(&folder->arena, "%s/%s", folder->path, name) : name;
}

/* Returns why it could not, or NULL. */
static const char *map_file(int file, Bytes *bytes) {
    struct stat status;
    if (fstat(file, &status) != 0)
        return strerror(errno);
    if (!S_ISREG(status.st_mode))
        return "it is not a regular file";
    if (!status.st_size)
        return "it is empty";
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED)
        return strerror(errno);
    *bytes = (Bytes){(size_t)status.st_size, data};
    return NULL;
}

Bytes folder_read(Folder *folder, const char *name) {
    folder_blame(folder, name);
    PUSH(&folder->arena, folder->maps, (Bytes){0});
    Bytes *bytes = &folder->maps.at[folder->maps.count - 1];
    int file = open(folder->reading, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        arena_fail(&folder->arena, ERROR_SYSTEM, "%s", strerror(errno));
    const char *cause = map_file(file, bytes);
    close(file);
    if (cause)
        arena_fail(&folder->arena, ERROR_INVALID, "%s", cause);
    return *bytes;
}

const char *folder_checksum(Folder *folder, Bytes bytes) {
    uint8_t hash[CHECKSUM_BYTES];
    size_t length = 2 * sizeof hash + 1;
    if (sodium_init() < 0) /* it picks the quickest code for this processor */
        arena_fail(&folder->arena, ERROR_SYSTEM, "libsodium cannot start");
    crypto_generichash(hash, sizeof hash, bytes.data, bytes.len, NULL, 0);
    return sodium_bin2hex(NEW_ARRAY(&folder->arena, char, length), length, hash, sizeof hash);
}

static void require_checksum(Folder *folder, const char *name, Bytes bytes) {
    if (!strstr(name, folder_checksum(folder, bytes)))
        arena_fail(&folder->arena, ERROR_INVALID,
                   "it is damaged or from another export: its checksum is not the one in its name");
}

static Bytes without_byte_order_mark(Bytes text) {
    size_t mark = text.len >= 3 && !memcmp(text.data, "\xef\xbb\xbf", 3) ? 3 : 0;
    return (Bytes){text.len - mark, text.data + mark};
}

Bytes folder_read_checked(Folder *folder, const char *name) {
    Bytes bytes = folder_read(folder, name);
    require_checksum(folder, name, bytes);
    return bytes;
}

Bytes folder_read_checked_text(Folder *folder, const char *name) {
    Bytes text = without_byte_order_mark(folder_read(folder, name));
    Bytes bare = {0, NEW_ARRAY(&folder->arena, uint8_t, text.len)};
    for (size_t i = 0; i < text.len; i++)
        if (!text.data[i] || !strchr(" \t\r\n", text.data[i]))
            bare.data[bare.len++] = text.data[i];
    require_checksum(folder, name, bare);
    return text;
}

json_t *folder_parse(Folder *folder, Bytes json) {
    json_error_t error;
    json = without_byte_order_mark(json);
    PUSH(&folder->arena, folder->documents, NULL);
    json_t *root = folder->documents.at[folder->documents.count - 1] =
        json_loadb((const char *)json.data, json.len, JSON_REJECT_DUPLICATES, &error);
    if (!root)
        arena_fail(&folder->arena, ERROR_INVALID, "its JSON is wrong in line %d: %s", error.line,
                   error.text);
    return root;
}

void folder_unpack(Folder *folder, json_t *value, const char *format, ...) {
    json_error_t error;
    va_list args;
    va_start(args, format);
    int status = json_vunpack_ex(value, &error, 0, format, args);
    va_end(args);
    if (status)
        arena_fail(&folder->arena, ERROR_INVALID, "its JSON is not as expected: %s", error.text);
}
