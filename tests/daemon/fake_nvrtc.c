/* An NVRTC that is instant, and misbehaves on demand. Its "cubin" is the kernel's source, padded by
 * $FAKE_PADDING bytes. In the directory $FAKE_NVRTC it notes each compile in the file `compiled`,
 * and looks for files named after a misdeed: a kernel whose source has a file's word commits it. */
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FAILED = 6 }; /* NVRTC_ERROR_COMPILATION */

static FILE *open_file(const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVRTC"), name);
    return fopen(path, mode);
}

static bool is_told_to(const char *misdeed, const char *source) {
    char word[64] = "";
    FILE *file = open_file(misdeed, "re");
    bool told = file && fgets(word, sizeof word, file) && strstr(source, word);
    if (file)
        fclose(file);
    return told;
}

static int descend(volatile const char *above) {
    volatile char frame[1024] = {1};
    return above[0] ? descend(frame) + frame[1] : 0;
}

/* The real one recurses deeply. */
static bool has_large_stack(void) {
    pthread_attr_t thread;
    size_t size = 0;
    pthread_getattr_np(pthread_self(), &thread);
    pthread_attr_getstacksize(&thread, &size);
    pthread_attr_destroy(&thread);
    return size >= 8 << 20;
}

int nvrtcCreateProgram(char **program, const char *unit) {
    const char *kernel = strstr(unit, "#line 1 \"kernel\"");
    *program = strdup(kernel ? kernel : "");
    return 0;
}

int nvrtcCompileProgram(const char *program) {
    const char *name = strstr(program, "pointwise");
    FILE *log = name ? open_file("compiled", "ae") : NULL;
    if (log) {
        fprintf(log, "%.*s\n", (int)strcspn(name, "( \n"), name);
        fclose(log);
    }
    if (!has_large_stack() || is_told_to("abort", program))
        abort();
    while (is_told_to("hang", program))
        usleep(5000);
    return is_told_to("overflow", program) ? descend("!") : FAILED * is_told_to("fail", program);
}

int nvrtcGetCUBINSize(const char *program, size_t *size) {
    const char *padding = getenv("FAKE_PADDING");
    *size = strlen(program) + 1 + (padding ? strtoul(padding, NULL, 10) : 0);
    return 0;
}

int nvrtcGetCUBIN(const char *program, char *cubin) {
    size_t size;
    nvrtcGetCUBINSize(program, &size);
    strncpy(cubin, program, size);
    return 0;
}

int nvrtcGetPTXSize(void) {
    return FAILED;
}

int nvrtcGetPTX(void) {
    return FAILED;
}

int nvrtcGetNumSupportedArchs(int *count) {
    *count = 0;
    return 0;
}

int nvrtcGetSupportedArchs(void) {
    return 0;
}

int nvrtcDestroyProgram(char **program) {
    free(*program);
    return 0;
}

int nvrtcGetProgramLogSize(const char *program, size_t *size) {
    (void)program;
    *size = 0;
    return 0;
}

int nvrtcGetProgramLog(void) {
    return 0;
}

const char *nvrtcGetErrorString(int result) {
    return result == FAILED ? "it was told to fail" : "out of memory";
}

int nvrtcVersion(int *major, int *minor) {
    *major = 13;
    *minor = 0;
    return 0;
}
