/* A progress bar for a transfer, on standard error. It draws nothing unless that is a terminal. */
#pragma once

#include "common/base.h"

struct progress {
    size_t start_bytes;
    size_t total_bytes;
    double start_ms;
    double drawn_ms; /* 0 until the bar is first drawn */
    bool visible;
};

void progress_start(struct progress *progress, size_t start_bytes, size_t total_bytes, bool wanted);
void progress_update(struct progress *progress, size_t done_bytes);
/* Ends the bar's line. */
void progress_end(struct progress *progress);
