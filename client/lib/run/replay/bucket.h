/* A bucket holds the recordings of one plan at one set of sizes on one stream. */
#pragma once

#include "client/lib/run/replay/gauge.h"
#include "client/lib/run/replay/policy.h"
#include "client/lib/run/replay/recording.h"
#include "client/lib/run/replay/share.h"

/* It has no padding. */
typedef struct {
    const Plan *plan;
    uint64_t stream, library_settings;
} BucketKey;

typedef struct {
    Device *device;
    ReplayPolicy *policy;
    BucketKey key;
    bool is_busy;
    uint64_t last_used;
    /* The rest belongs to the call that has made it busy. A first call is plain, so that libraries
     * make their choices outside a capture. It stays warm until the gauge has decided. */
    enum { COLD, WARM, PLAIN, RECORDING } state;
    uint64_t first_thread;
    Arena arena;
    Gauge gauge;
    const Token **tokens; /* by buffer; NULL if there are none */
    Segmentation segmentation;
    size_t scratch_bytes;
    Share *share;
    uint64_t slab_serial;           /* of the one that the recordings were made with */
    Slab *slab;                     /* during a call */
    size_t ahead;                   /* how many segments this call has yet to reach */
    bool was_charged, has_replayed; /* in this call */
    int64_t symbols[];
} Bucket;

/* A call that has made the bucket busy begins and ends with these. */
void bucket_begin_call(Bucket *bucket, const Executor *e);
void bucket_end_call(Bucket *bucket, const Executor *e, bool done);
/* Runs the segment that starts at this step, if one does. Returns the step to go on from. */
size_t bucket_run(Bucket *bucket, Executor *e, size_t step);
/* After each step that was done plainly. */
void bucket_note_step(Bucket *bucket, const Executor *e);
/* Only one that is RECORDING may wait. */
void bucket_free(Bucket *bucket);
