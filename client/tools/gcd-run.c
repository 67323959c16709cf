/* gcd-run: compiles graphs in text form and runs them, or runs exported models. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/tools/exported.h"
#include "client/tools/sample.h"
#include "common/cli.h"
#include "common/printable.h"
#include "common/system/file.h"

enum { MAX_SKIPS = 64 };

static const Usage usage = {
    "gcd-run",
    "usage: gcd-run [OPTION]... FILE.gcd|DIR...\n"
    "Compiles graphs in text form and runs them, or runs exported models.\n"
    "It makes up each graph's inputs, and prints its outputs, mutated inputs and gradients.\n"
    "FILE may be '-'. It finds the daemon as gcd-stat does.\n"
    "DIR is from torch_gcd.export(). It runs on its example inputs, and needs no daemon.\n"
    "\n"
    "Options:\n"
    "  --target NAME      sm_80 ... sm_120, or emu (default: $GCD_TARGET, or the first GPU's)\n"
    "  --compile-only     do not run; needs no GPU if the target is named\n"
    "  --data FILE        take the inputs from this file, which GCD_VERIFY writes; for a DIR,\n"
    "                     from this safetensors file\n"
    "  --dump             print the graph after each of the compiler's stages instead, and\n"
    "                     leave the cache alone\n"
    "  --size N           the value of every symbol, as far as its range allows (default: 16)\n"
    "  --skip PASS[:A-B]  leave out a pass or a subsystem, or its applications A to B,\n"
    "                     counted from 0\n",
};

typedef struct {
    Arena arena;
    ProgramSpec spec;
    bool compile_only, dump;
    bool is_for_text; /* a flag has been given that a directory does not take */
    int64_t size;
    const char *data;
    Gcd__Skip skips[MAX_SKIPS], *skip_list[MAX_SKIPS];
} Runner;

static void add_skip(Runner *r, char *text) {
    Options *options = &r->spec.options;
    if (options->n_skips == MAX_SKIPS)
        cli_misuse(&usage, "--skip may be given %d times", MAX_SKIPS);
    Gcd__Skip *skip = r->skip_list[options->n_skips] = &r->skips[options->n_skips];
    gcd__skip__init(skip);
    skip->pass = strsep(&text, ":");
    skip->last = UINT32_MAX;
    if (text) {
        skip->first = (uint32_t)cli_integer(&usage, "--skip", strsep(&text, "-"), 0, UINT32_MAX);
        skip->last = text ? (uint32_t)cli_integer(&usage, "--skip", text, skip->first, UINT32_MAX)
                          : skip->first;
    }
    options->skips = r->skip_list;
    options->n_skips++;
}

static void read_flags(Runner *r, int argc, char **argv) {
    static const struct option options[] = {
        {"target", required_argument, NULL, 't'},
        {"compile-only", no_argument, NULL, 'c'},
        {"dump", no_argument, NULL, 'd'},
        {"size", required_argument, NULL, 'n'},
        {"skip", required_argument, NULL, 's'},
        {"data", required_argument, NULL, 'i'},
        CLI_STANDARD_OPTIONS,
    };
    gcd__options__init(&r->spec.options);
    char *setting = getenv("GCD_TARGET");
    r->spec.options.target = setting ? setting : "";
    r->size = 16;
    for (int flag; (flag = cli_next(&usage, argc, argv, options)) != -1;) {
        if (flag == 't')
            r->spec.options.target = optarg;
        else if (flag == 'n')
            r->size = cli_integer(&usage, "--size", optarg, 0, INT64_MAX);
        else if (flag == 'i')
            r->data = optarg;
        else if (flag == 's')
            add_skip(r, optarg);
        r->compile_only |= flag == 'c' || flag == 'd';
        r->dump |= flag == 'd';
        r->is_for_text |= flag != 't' && flag != 'i';
    }
    if (optind == argc)
        cli_misuse(&usage, "a file is needed");
}

static bool open_device(Runner *r, Error *error) {
    const char *target = r->spec.options.target;
    if (r->compile_only && *target)
        return true;
    Device *device = r->spec.device =
        strcmp(target, "emu") ? device_open_cuda(0, error) : device_open_emulator(error);
    if (!device)
        return error_wrap(error,
                          "without a GPU, use '--target emu' or '--compile-only --target sm_90'");
    if (*target && strcmp(target, device->target) != 0)
        return error_set(error, ERROR_INVALID,
                         "the GPU is %s, and cannot run %.40s: add --compile-only", device->target,
                         target);
    return true;
}

static void print_dump(void *context) {
    Runner *r = context;
    fputs(spec_dry_run(&r->arena, &r->spec, GCD__REQUEST__KIND_DUMP)->text, stdout);
}

static bool compile_and_run(Runner *r, const char *path, Error *error) {
    static const char *const sources[] = {"miss", "hit", "joined"};
    Program *program = program_new(&r->spec, error);
    if (!program)
        return false;
    const Variant *v = program->first;
    size_t kernels = v->artifact->n_kernels;
    printf("%s: %s, key %.12s, %zu kernel%s for %s, %.1f ms\n", path,
           sources[(unsigned)v->compiled->source % COUNT_OF(sources)], v->compiled->key, kernels,
           kernels == 1 ? "" : "s", v->options->target, v->request_seconds * 1e3);
    bool done = r->compile_only || sample_run(program, r->size, r->data, error);
    program_free(program);
    return done;
}

static bool handle_file(Runner *r, char *path, Error *error) {
    int file = strcmp(path, "-") ? open(path, O_RDONLY | O_CLOEXEC) : dup(STDIN_FILENO);
    char *text = file < 0 ? NULL : file_read(file, MAX_FRAME, &r->spec.length);
    r->spec.text = text;
    bool done = !text     ? error_set(error, ERROR_SYSTEM, "%s", strerror(errno))
                : r->dump ? arena_try(&r->arena, print_dump, r, error)
                          : compile_and_run(r, make_printable(path), error);
    if (file >= 0)
        close(file);
    free(text);
    arena_free(&r->arena);
    return done || error_wrap(error, "%s", path);
}

static bool handle_path(Runner *r, char *path, Error *error) {
    struct stat status;
    if (!strcmp(path, "-") || stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return handle_file(r, path, error);
    if (r->is_for_text)
        return error_set(error, ERROR_INVALID, "%s: a directory takes only --target and --data",
                         path);
    return exported_run(r->spec.device, path, r->data, error);
}

int main(int argc, char **argv) {
    static Runner r;
    Error error;
    read_flags(&r, argc, argv);
    bool ready = open_device(&r, &error);
    int status = ready ? EXIT_SUCCESS : cli_fail(&usage, error.message);
    for (int i = optind; ready && i < argc; i++) {
        if (!handle_path(&r, argv[i], &error))
            status = cli_fail(&usage, error.message);
        if (!(ready = cli_flush(&error)))
            status = cli_fail(&usage, error.message);
    }
    if (r.spec.device)
        r.spec.device->methods->close(r.spec.device);
    return status;
}
