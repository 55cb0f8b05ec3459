/* Who sent a request. A plain value, so it outlives a reload of the keys. */
#pragma once

#include "common/base.h"

enum { CALLER_NAME_BYTES = 64 }; /* with the NUL */

/* On a server with no keys, both names are empty and everyone is an admin. */
struct caller {
    char name[CALLER_NAME_BYTES];   /* of its key; safe to log */
    char tenant[CALLER_NAME_BYTES]; /* callers share cache and stored responses only if equal */
    bool admin;
    uint32_t max_requests; /* at once; 0 is no limit */
};
