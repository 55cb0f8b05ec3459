/* Which keys a row of sparse attention sees. A sequence is cut into groups of tokens, and a row
 * sees the best of the groups that are whole, and then the rest up to itself. It numbers those keys
 * from 0 in the order of the sequence, and attends to them as if there were no others. */
#pragma once

#include "common/base.h"

#ifdef __CUDACC__
#define EITHER_SIDE __host__ __device__ inline
#else
#define EITHER_SIDE static inline
#endif

/* All zeros is dense attention. */
struct selection {
    uint32_t *groups;      /* [rows, kept_groups], ascending; unset in rows that drop none */
    uint32_t group_tokens; /* divides PAGE_TOKENS */
    uint32_t kept_groups;
};

/* The first place in a sequence whose row does not see every key. */
EITHER_SIDE uint32_t selection_start(const struct selection *selection)
{
    return selection->kept_groups > 0 ? (selection->kept_groups + 1) * selection->group_tokens - 1
                                      : UINT32_MAX;
}

/* How many of some consecutive rows come before that. */
EITHER_SIDE uint32_t selection_dense_rows(const struct selection *selection, uint32_t first_place,
                                          uint32_t row_count)
{
    uint32_t start = selection_start(selection);
    return first_place < start ? MIN(row_count, start - first_place) : 0;
}

EITHER_SIDE uint32_t selection_key_count(const struct selection *selection, uint32_t place)
{
    if (place < selection_start(selection))
        return place + 1;
    return selection->kept_groups * selection->group_tokens + (place + 1) % selection->group_tokens;
}

/* Where a row's key lies in the sequence. `place` is where the row itself does. */
EITHER_SIDE uint32_t selection_place(const struct selection *selection, uint32_t row,
                                     uint32_t place, uint32_t key)
{
    if (place < selection_start(selection))
        return key;
    uint32_t size = selection->group_tokens;
    uint32_t group = key / size < selection->kept_groups
                         ? selection->groups[row * selection->kept_groups + key / size]
                         : (place + 1) / size;
    return group * size + key % size;
}
