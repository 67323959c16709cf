#include "tests/unit/unit.h"

#include <math.h>
#include <string.h>

#include "common/dtype.h"
#include "common/graph/graph.h"

static const char every_feature[] =
    "allow tf32\n"
    "allow reduced_precision_sums\n"
    "require determinism\n"
    "default f64\n"
    "symbol s0 from -2 to 9\n"
    "%0 = input bf16[s0, min(s0 * 2, 7) // (s0 + 1)]{1, s0 % 3} requires_grad\n"
    "%1 = input s0\n"
    "%2 = input i64[] seed\n"
    "%3, %4 = no_grad recompute 7 opaque my.op.overload(%0, [1, (2), s0, none], -0.0, "
    "1e+300, nan, -inf, true, \"word\", i8)"
    " writes %0 : f32[2]{1}, bf16[]+4 in %0\n"
    "aten.nothing([], -9223372036854775808)\n"
    "output %3, s0 + -1, 5\n";

ARENA_TEST(text_survives_parsing_packing_and_printing) {
    Graph *graph = graph_parse(arena, every_feature, strlen(every_feature)).graph;
    graph = UNPACK(arena, graph, wire_pack(arena, &graph->base));
    graph_validate(arena, graph);
    Text text = text_new(arena);
    graph_print(&text, graph);
    assert_string_equal(text.data, every_feature);
}

ARENA_TEST(fields_are_left_out_at_any_depth) {
    static const char source[] = "allow tf32\nrequire determinism\n%0 = input f32[2]\n"
                                 "%1 = no_grad aten.neg(%0)\noutput %1\n";
    const Graph *graph = graph_parse(arena, source, strlen(source)).graph;
    const char *omitted;
    Text text = text_new(arena);
    graph_print(&text,
                wire_without(arena, &graph->base, "Graph.tf32 Call.no_grad Call.region", &omitted));
    assert_string_equal(text.data,
                        "require determinism\n%0 = input f32[2]\n%1 = aten.neg(%0)\noutput %1\n");
    assert_string_equal(omitted, "Call.no_grad");
    assert_true(graph->tf32 && graph->calls[0]->no_grad);
    wire_without(arena, &graph->base, "Call.opaque Type.shares", &omitted);
    assert_null(omitted);
}

static void every_short_float_survives(void **state) {
    (void)state;
    for (DType dtype = F16; dtype <= BF16; dtype++) {
        for (unsigned bits = 0; bits <= UINT16_MAX; bits++) {
            uint16_t stored = (uint16_t)bits, again;
            double value = dtype_read(dtype, &stored, 0);
            dtype_write(dtype, &again, 0, value);
            assert_true(again == stored || (isnan(value) && isnan(dtype_read(dtype, &again, 0))));
        }
    }
}

static void ties_round_to_even(void **state) {
    (void)state;
    assert_true(dtype_round(BF16, 257) == 256 && dtype_round(BF16, 259) == 260);
    assert_true(dtype_round(F16, 65519) == 65504 && isinf(dtype_round(F16, 65520)));
    assert_true(dtype_round(F16, 0x1p-25) == 0 && dtype_round(F16, 0x3p-25) == 0x1p-23);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(text_survives_parsing_packing_and_printing),
                                       cmocka_unit_test(fields_are_left_out_at_any_depth),
                                       cmocka_unit_test(every_short_float_survives),
                                       cmocka_unit_test(ties_round_to_even)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
