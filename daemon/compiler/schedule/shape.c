#include <inttypes.h>

#include "daemon/compiler/schedule/schedule.h"

void schedule_define_shape(Emitter *e, DType dtype, const ShapeConstant *constants, size_t count) {
    line(e, "struct Shape {");
    line(e, "typedef %s T;", spell_stored_type(dtype));
    for (size_t i = 0; i < count; i++)
        line(e, "enum { %s = %" PRId64 " };", constants[i].name, constants[i].value);
    line(e, "};");
}
