/* Text from a client, a file or a compiler, made safe for a terminal and a log. */
#pragma once

/* Replaces with '?' each control character but tab and line feed, so that it can be printed. */
char *make_printable(char *string);
