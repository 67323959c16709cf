/* Why a client sends a graph through AOTAutograd. The daemon has a counter for each. */
#pragma once

#define DEPARTURE_PREFIX "via_aot_"

#define DEPARTURES(X)                                                                              \
    X(via_aot_requested)                                                                           \
    X(via_aot_gradients)                                                                           \
    X(via_aot_python_call)                                                                         \
    X(via_aot_higher_order_op)                                                                     \
    X(via_aot_tensor_subclass)                                                                     \
    X(via_aot_data_dependent)                                                                      \
    X(via_aot_aliasing)                                                                            \
    X(via_aot_mismatch)                                                                            \
    X(via_aot_other)
