#include "common/system/file.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

bool file_write(int file, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(file, (const char *)data + done, size - done);
        if (count < 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

char *file_read(int file, size_t limit, size_t *size) {
    char *data = NULL;
    size_t capacity = 0;
    for (*size = 0; *size <= limit;) {
        if (*size + 1 >= capacity) {
            char *larger = realloc(data, capacity = 2 * capacity + 4096);
            if (!larger)
                break;
            data = larger;
        }
        ssize_t count = read(file, data + *size, capacity - *size - 1);
        if (count == 0) {
            data[*size] = '\0';
            return data;
        }
        if (count < 0 && errno != EINTR)
            break;
        *size += count > 0 ? (size_t)count : 0;
    }
    int cause = *size > limit ? EFBIG : errno;
    free(data);
    errno = cause;
    return NULL;
}
