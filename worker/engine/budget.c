#include "worker/engine/budget.h"

#include "worker/cache/cache.h"

/* The host's memory has other users. A GPU's needs only a margin for its driver and libraries. */
enum { HOST_SHARE = 4, SLOTS_SHARE = 4, DEVICE_MARGIN_SHARE = 16, DEVICE_MARGIN_BYTES = 512 * MIB };
enum { SLOTS_FOR_A_TRIAL = 4 };

static size_t free_bytes(const struct model *model)
{
    return model->backend->table->free_bytes(model->backend);
}

void budget_plan_batches(struct budget *budget, const struct model *model,
                         const struct settings *settings)
{
    const struct backend *backend = model->backend;
    size_t affordable = free_bytes(model) / SLOTS_SHARE / model->layout.state_bytes;
    uint32_t parallel = (uint32_t)MAX(1, MIN(backend->parallel, affordable));
    *budget = (struct budget){
        .parallel = settings->parallel > 0 ? settings->parallel : parallel,
        .chunk_tokens = settings->chunk > 0 ? settings->chunk : backend->chunk_tokens,
        .context_tokens = settings->max_context > 0 ? settings->max_context : model->context_tokens,
    };
    if (settings->speculate > 0) {
        size_t spare_slots = MAX(1, MIN(affordable / SLOTS_FOR_A_TRIAL, MAX_TRIALS));
        budget->draft_tokens = settings->speculate;
        budget->trial_count = (uint32_t)MIN(budget->parallel, spare_slots);
        budget->draft_rows = MIN(budget->trial_count * budget->draft_tokens, MAX_DRAFT_ROWS);
    }
    /* Background work, like a trial, writes to a second slot, so that it can be abandoned. */
    budget->slot_count = MAX(budget->parallel + budget->trial_count, 2);
}

bool budget_plan_cache(struct budget *budget, const struct model *model,
                       const struct settings *settings, struct error *error)
{
    size_t block_bytes = cache_block_bytes(&model->layout);
    size_t slot_bytes = budget->slot_count * model->layout.state_bytes;
    size_t context_bytes = pages_for(budget->context_tokens) * block_bytes;
    size_t room = free_bytes(model);
    if (slot_bytes + block_bytes > room)
        return error_input(error,
                           "the state of %u running requests needs %zu MiB more than is free",
                           budget->parallel, divide_up(slot_bytes + block_bytes - room, MIB));
    room -= slot_bytes;

    /* Running requests need their pages even where nothing is kept after them. */
    size_t bytes = settings->device_cache;
    budget->keeps_nothing = bytes == 0;
    if (bytes == SIZE_AUTOMATIC || budget->keeps_nothing) {
        bytes = model->backend->host_memory
                    ? room / HOST_SHARE / settings->host_workers
                    : room - MIN(MAX(room / DEVICE_MARGIN_SHARE, DEVICE_MARGIN_BYTES), room / 2);
        bytes = MAX(bytes, MIN(settings->max_context > 0 ? context_bytes : block_bytes, room));
    } else if (bytes > room) {
        return error_input(error, "--device-cache is %zu MiB more than is free",
                           divide_up(bytes - room, MIB));
    }

    if (bytes < block_bytes)
        return error_input(error, "--device-cache must hold at least one page of %zu KiB",
                           divide_up(block_bytes, KIB));
    if (settings->max_context > 0 && context_bytes > bytes)
        return error_input(error, "--max-context %u needs a cache of %zu MiB, and there are %zu",
                           settings->max_context, divide_up(context_bytes, MIB), bytes / MIB);
    budget->block_count = (uint32_t)MIN(bytes / block_bytes, UINT32_MAX / PAGE_TOKENS);
    budget->context_tokens = MIN(budget->context_tokens, budget->block_count * PAGE_TOKENS);
    return true;
}
