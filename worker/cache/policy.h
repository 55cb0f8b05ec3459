/* Where checkpoints go, and which to give up first. Pure functions, with no model and no tree. */
#pragma once

#include "proto/message.h"

enum { MAX_PLACEMENTS = 256 };

struct placement {
    uint32_t position;
    enum checkpoint_kind kind;
};

/* In ascending order of positions. */
struct placements {
    uint32_t count;
    struct placement items[MAX_PLACEMENTS];
};

/* A read that is about to start. */
struct read {
    uint32_t start;         /* where it resumes */
    uint32_t shared_tokens; /* where it leaves the tree */
    uint32_t end;
    enum checkpoint_kind end_kind;
    const struct boundary *boundaries;
    uint32_t boundary_count;
    uint32_t period_tokens;
    uint32_t allowance; /* of checkpoints */
};

void policy_place(struct placements *placements, const struct read *read);
/* Does nothing if the list is full, or has that position. */
void placements_insert(struct placements *placements, struct placement placement);

/* What is known of a checkpoint, or of one that might be made. */
struct standing {
    enum checkpoint_kind kind;
    uint32_t position;
    uint32_t rounds; /* how many times its conversation had come back */
    uint32_t hits;
    uint64_t age;  /* in requests since one last passed through it */
    uint64_t idle; /* in requests since it was made or resumed from */
    /* Nothing else needs the pages before it, so keeping it keeps a whole branch. */
    bool leaf;
    /* Without it, a request would read again from this many tokens back: to the checkpoint before
     * it, or for a leaf to the start of the branch that it was the last to use. */
    uint32_t saved_tokens;
    double state_tokens; /* its size, in tokens' worth of pages */
};

/* The lowest goes first. */
typedef double worth_function(const struct standing *standing);

/* The chance of use, times the reading that it saves, over its size. */
double policy_worth(const struct standing *standing);
