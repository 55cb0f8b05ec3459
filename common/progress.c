#include "common/progress.h"

#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"

enum { REDRAW_MS = 100 };

void progress_start(struct progress *progress, size_t start_bytes, size_t total_bytes, bool wanted)
{
    *progress = (struct progress){
        .start_bytes = start_bytes,
        .total_bytes = total_bytes,
        .start_ms = clock_now_ms(),
        /* A small file is there before anyone could read its bar. */
        .visible = wanted && total_bytes >= MIB && isatty(STDERR_FILENO),
    };
}

void progress_update(struct progress *progress, size_t done_bytes)
{
    static const char full[] = "==============================";
    const int width = (int)sizeof full - 1;
    double now_ms = clock_now_ms();
    if (!progress->visible ||
        (now_ms - progress->drawn_ms < REDRAW_MS && done_bytes < progress->total_bytes))
        return;

    progress->drawn_ms = now_ms;
    progress->start_bytes = MIN(progress->start_bytes, done_bytes);
    double share = (double)done_bytes / (double)progress->total_bytes;
    double elapsed_s = MAX(now_ms - progress->start_ms, 1) / 1e3;
    fprintf(stderr, "\r[%-*.*s] %3d%%  %.0f of %.0f MiB  %6.1f MiB/s", width, (int)(share * width),
            full, (int)(share * 100), (double)done_bytes / MIB, (double)progress->total_bytes / MIB,
            (double)(done_bytes - progress->start_bytes) / MIB / elapsed_s);
}

void progress_end(struct progress *progress)
{
    if (progress->drawn_ms > 0)
        fputc('\n', stderr);
}
