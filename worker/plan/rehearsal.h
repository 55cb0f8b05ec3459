/* A worker's start, played through on tallies. It runs the code that a real start does, so its
 * sizes cannot drift from the real ones, but it loads no weights and takes no device memory. */
#pragma once

#include "worker/backend/tally.h"
#include "worker/engine/budget.h"
#include "worker/plan/fit.h"

/* What is to be run. All is borrowed. */
struct wish {
    const struct settings *settings;
    const struct model_files *files;
    struct model_options options;
};

/* Finds what the model would ask of devices like this one. */
bool rehearsal_survey(struct footprint *footprint, const struct wish *wish, struct backend *device,
                      struct error *error);

/* Appends the memory plan: a line for each device, one for the host if it has experts, and one for
 * the context. Fails where the real start would for lack of memory. */
bool rehearsal_describe(struct string_list *lines, const struct wish *wish,
                        const struct split *split, struct arena *arena, struct error *error);
