/* How one request differs from another. Both are as key_request_text() writes them. Values are
 * numbered by position, so only those at the same position are compared. */
#pragma once

#include "common/text.h"

/* Inputs, calls and settings that differ. Types that merely follow from them do not count. */
size_t difference_count(const char *now, const char *before);
/* A line for each of the first few, such as "input 0: size 128, was 64". Fails the text's arena. */
void difference_print(Text *text, const char *now, const char *before);
