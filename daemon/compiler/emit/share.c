/* Kernels that differ only in their numbers get one source, in which the numbers that differ are
 * parameters. A network whose layers have a dozen shapes then costs NVRTC little more than one
 * whose layers are equal. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/compiler/emit/emitter.h"

enum { MAX_SHARED_NUMBERS = 32 };

typedef struct {
    Kernel *kernel;
    LIST(uint64_t) numbers;
} Variation;

typedef LIST(Variation *) Family;

/* Copies the text up to the next mark. Returns that mark, or NULL at the end. */
static const char *copy_to_mark(Text *text, const char *from) {
    size_t length = strcspn(from, INDEX_MARK FLOAT_MARK);
    text_add(text, "%.*s", (int)length, from);
    return from[length] ? from + length : NULL;
}

static const char *after(const char *mark) {
    return strchr(mark, *END_MARK) + 1;
}

/* Returns the source without its numbers. */
static Text take_numbers(Arena *arena, Variation *v) {
    Text outline = text_new(arena);
    const char *mark = kernel_source(arena, v->kernel, 0);
    for (; (mark = copy_to_mark(&outline, mark)); mark = after(mark)) {
        text_add(&outline, "%c", *mark);
        PUSH(arena, v->numbers, strtoull(mark + 1, NULL, 10));
    }
    return outline;
}

static bool always_equal(const Family *family, size_t a, size_t b) {
    EACH (v, *family)
        if (v->numbers.at[a] != v->numbers.at[b])
            return false;
    return true;
}

static bool differs(const Family *family, size_t position) {
    EACH (v, *family)
        if (v->numbers.at[position] != family->at[0]->numbers.at[position])
            return true;
    return false;
}

typedef struct {
    size_t firsts[MAX_SHARED_NUMBERS], count; /* where each new parameter is first used */
    int *of;                                  /* by position: its parameter plus 1, or 0 */
} Parameters;

static bool choose_parameters(Arena *arena, const Family *family, Parameters *chosen) {
    size_t count = family->at[0]->numbers.count;
    *chosen = (Parameters){.of = NEW_ARRAY(arena, int, count)};
    for (size_t i = 0; i < count; i++) {
        if (!differs(family, i))
            continue;
        size_t k = 0;
        while (k < chosen->count && !always_equal(family, chosen->firsts[k], i))
            k++;
        if (k == MAX_SHARED_NUMBERS)
            return false;
        if (k == chosen->count)
            chosen->firsts[chosen->count++] = i;
        chosen->of[i] = (int)k + 1;
    }
    return true;
}

static void add_literal(Text *text, bool is_float, uint64_t bits) {
    float real;
    memcpy(&real, &(uint32_t){(uint32_t)bits}, sizeof real);
    if (is_float)
        text_put(text, spell_number(text->arena, F32, (Number){.real = real}));
    else
        text_add(text, "%" PRIu64, bits);
}

static void resolve(Ir *ir, const Variation *v, const Parameters *chosen) {
    Kernel *kernel = v->kernel;
    Text text = text_new(ir->arena);
    size_t i = 0;
    for (const char *mark = kernel->statements; (mark = copy_to_mark(&text, mark));
         mark = after(mark), i++) {
        bool is_float = *mark == *FLOAT_MARK;
        if (chosen->count && chosen->of[i])
            text_add(&text, "%s(n%zu)", is_float ? "float_from_bits" : "index",
                     kernel->integers.count + (size_t)chosen->of[i] - 1);
        else
            add_literal(&text, is_float, v->numbers.at[i]);
    }
    kernel->statements = text.data;
    for (size_t k = 0; k < chosen->count; k++)
        PUSH(ir->arena, kernel->integers, ir_int(ir, (int64_t)v->numbers.at[chosen->firsts[k]]));
}

void share_sources(Ir *ir, Kernel **kernels, size_t count) {
    Table by_outline = {0};
    LIST(Family *) families = {0};
    for (size_t i = 0; i < count; i++) {
        if (!kernels[i])
            continue;
        Variation *v = NEW(ir->arena, Variation);
        v->kernel = kernels[i];
        Text outline = take_numbers(ir->arena, v);
        Family **family =
            (Family **)table_slot(ir->arena, &by_outline, outline.data, outline.length);
        if (!*family)
            PUSH(ir->arena, families, *family = NEW(ir->arena, Family));
        PUSH(ir->arena, **family, v);
    }
    EACH (family, families) {
        Parameters chosen;
        if (!choose_parameters(ir->arena, family, &chosen) ||
            (chosen.count &&
             !session_applies(ir->session, PASS_SHARE, family->at[0]->kernel->call)))
            chosen.count = 0;
        EACH (v, *family)
            resolve(ir, v, &chosen);
    }
}
