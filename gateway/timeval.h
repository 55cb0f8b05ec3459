/* Delays as libevent takes them. */
#pragma once

#include <stdint.h>
#include <sys/time.h>

static inline struct timeval timeval_of_ms(uint64_t ms)
{
    return (struct timeval){.tv_sec = (time_t)(ms / 1000),
                            .tv_usec = (suseconds_t)(ms % 1000) * 1000};
}
