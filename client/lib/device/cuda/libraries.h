/* Finds NVIDIA's libraries, which libgcd opens only when it needs them. */
#pragma once

/* The first of `names`, which end with NULL: PyTorch's copy if it is loaded; else one that came
 * with NVRTC, perhaps in the wheel of that name; else the system's. NULL leaves a dlerror(). */
void *libraries_open(const char *wheel, const char *const *names);
