/* How this gateway's requests have fared since it started. Event loop only. */
#pragma once

#include "proto/message.h"

enum { HISTOGRAM_BOUNDS = 24 };

/* Each bucket's largest time. One more bucket follows, which has no bound. */
extern const double HISTOGRAM_BOUNDS_MS[HISTOGRAM_BOUNDS];

struct histogram {
    uint64_t counts[HISTOGRAM_BOUNDS + 1]; /* each of its own bucket alone */
    double sum_ms;
};

enum fate {
    FATE_COMPLETE,
    FATE_FAILED,    /* after it had begun to generate */
    FATE_ABANDONED, /* by its client */
    FATE_REFUSED,   /* before it could generate */
    FATE_COUNT,
};

/* As the metrics and GET /requests spell it. */
const char *fate_name(enum fate fate);

/* Starts zeroed. */
struct tally {
    uint64_t fates[FATE_COUNT];
    struct histogram first_token[TIER_COUNT]; /* by the tier that the prompt resumed from */
    struct histogram inter_token;
};

void histogram_add(struct histogram *histogram, double ms);
