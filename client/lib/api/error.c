/* gcd.h's errors. */
#include "client/lib/api/api.h"

Error *api_error(void) {
    static _Thread_local Error last;
    return &last;
}

gcd_status api_status(bool done) {
    return done ? GCD_OK : (gcd_status)api_error()->code;
}

const char *gcd_last_error(void) {
    return api_error()->message;
}
