/* Generates text from a directory that export_decoder.py has written. It needs no Python or daemon.
 *
 *     cc decode.c $(pkg-config --cflags --libs gcd) -o decode
 *     ./decode DIR COUNT TOKEN...
 *
 * It prints the prompt, which is given as tokens, and COUNT more. Without a GPU it uses the
 * emulator.
 */
#include <gcd.h>
#include <stdio.h>
#include <stdlib.h>

enum { NEXT, LOGITS, OUTPUTS };

static void require(int holds, const char *complaint) {
    if (!holds) {
        fprintf(stderr, "decode: %s\n", complaint);
        exit(1);
    }
}

static void check(gcd_status status) {
    require(status == GCD_OK, gcd_last_error());
}

static int64_t read_number(const char *word) {
    char *end;
    int64_t number = strtoll(word, &end, 10);
    require(end != word && !*end && number >= 0, "the count and the tokens must be whole numbers");
    return number;
}

/* The vocabulary has each token's bytes, and a zero. */
static void print_token(FILE *vocabulary, int64_t token) {
    int c = 0;
    require(fseek(vocabulary, 0, SEEK_SET) == 0, "cannot read the vocabulary");
    while (token > 0 && (c = getc(vocabulary)) != EOF)
        token -= !c;
    while (c != EOF && (c = getc(vocabulary)) > 0)
        putchar(c < ' ' && c != '\n' && c != '\t' ? '?' : c);
    require(c != EOF, "a token is not in the vocabulary");
    fflush(stdout);
}

int main(int argc, char **argv) {
    require(argc > 3, "usage: decode DIR COUNT TOKEN...");
    gcd_device *device;
    gcd_model *model;
    if (gcd_device_open(0, &device) != GCD_OK)
        check(gcd_device_open(GCD_EMULATOR, &device));
    check(gcd_model_open(device, argv[1], &model));

    char path[4096];
    snprintf(path, sizeof path, "%s/vocabulary", argv[1]);
    FILE *vocabulary = fopen(path, "rb");
    require(vocabulary != NULL, "the directory has no vocabulary");

    int64_t count = read_number(argv[2]), length = argc - 3, token;
    gcd_tensor tokens = gcd_tensor_of(NULL, GCD_I64, 2, (int64_t[]){1, length}), outputs[OUTPUTS];
    check(gcd_device_alloc(device, (size_t)length * sizeof token, &tokens.owned));
    tokens.data = tokens.owned;
    for (int64_t i = 0; i < length; i++) {
        token = read_number(argv[3 + i]);
        check(gcd_device_write(device, (int64_t *)tokens.data + i, &token, sizeof token));
        print_token(vocabulary, token);
    }

    /* The model keeps its KV cache, so after the prompt it is given only its own last token. */
    for (int64_t i = 0; i < count; i++) {
        check(gcd_model_run(model, &tokens, 1, outputs, OUTPUTS, NULL));
        check(gcd_device_read(device, &token, outputs[NEXT].data, sizeof token));
        print_token(vocabulary, token);
        gcd_device_free(device, outputs[LOGITS].owned);
        gcd_device_free(device, tokens.owned);
        tokens = outputs[NEXT];
    }
    putchar('\n');

    fclose(vocabulary);
    gcd_device_free(device, tokens.owned);
    gcd_model_close(model);
    gcd_device_close(device);
    return 0;
}
