#include "worker/engine/steering.h"

#include <math.h>
#include <sodium.h>

static bool resolve_scales(float *scales, const struct request *request,
                           const struct control_vectors *vectors, struct error *error)
{
    for (uint32_t v = 0; v < vectors->count; v++)
        scales[v] = vectors->defaults[v].scale + 0.0F; /* -0 must hash as 0 does */
    for (uint32_t i = 0; i < request->steering_count; i++) {
        const struct steering_scale *wanted = &request->steering[i];
        uint32_t v = 0;
        while (v < vectors->count && !text_equals(vectors->defaults[v].name, wanted->name))
            v++;
        if (v == vectors->count || !isfinite(wanted->scale))
            return error_input(error,
                               "steering: entry %u names no control vector or no finite scale", i);
        scales[v] = wanted->scale + 0.0F;
    }
    return true;
}

/* Of the tenant's salt and something of a fixed size. */
static struct variant salted_digest(struct text salt, const void *bytes, size_t length)
{
    struct variant variant;
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof variant.digest);
    crypto_generichash_update(&state, bytes, length);
    if (salt.length > 0)
        crypto_generichash_update(&state, (const uint8_t *)salt.bytes, salt.length);
    crypto_generichash_final(&state, variant.digest, sizeof variant.digest);
    return variant;
}

static uint64_t note_key(const struct request *request, uint64_t conversation)
{
    struct variant digest = salted_digest(request->salt, &conversation, sizeof conversation);
    uint64_t key;
    memcpy(&key, digest.digest, sizeof key);
    return key | 1;
}

/* Conversations that differ only in their replies have one key, such as one question asked under
 * two steerings. The one that is steered as the request asks is taken to be its own. */
static struct text find_phases(struct cache *history, uint64_t key,
                               const struct steering_phase *current)
{
    struct text scales = {(const char *)current->scales, sizeof current->scales};
    struct text phases = cache_find_note(history, key, scales);
    return phases.bytes ? phases : cache_find_note(history, key, text_of(""));
}

/* The phases of the conversation that the request continues, or absent. */
static struct text recall(struct cache *history, const struct request *request,
                          const struct steering_phase *current)
{
    const struct lineage *lineage = &request->lineage;
    if (!history || lineage->previous_digest == 0)
        return (struct text){0};
    struct text phases = find_phases(history, note_key(request, lineage->previous_digest), current);
    /* An earlier try at this very turn knows them too. */
    return phases.bytes ? phases
                        : find_phases(history, note_key(request, lineage->digest), current);
}

/* A phase replaces those that start no earlier, and is none if it changes nothing. */
static void add_phase(struct steering_plan *plan, const struct request *request,
                      const struct steering_phase *phase)
{
    const struct lineage *lineage = &request->lineage;
    struct variant_run run = {
        .start = phase->first_message < lineage->message_count
                     ? MIN(lineage->message_starts[phase->first_message], request->prompt_count)
                     : request->prompt_count,
        .variant = salted_digest(request->salt, phase->scales, sizeof phase->scales),
    };
    while (plan->count > 0 && plan->runs[plan->count - 1].start >= run.start)
        plan->count--;
    plan->changed =
        plan->count > 0 && !variant_equals(&plan->runs[plan->count - 1].variant, &run.variant);
    if (plan->count == 0)
        run.start = 0;
    else if (!plan->changed)
        return;
    plan->phases[plan->count] = *phase;
    plan->runs[plan->count++] = run;
}

bool steering_plan(struct steering_plan *plan, const struct request *request,
                   const struct control_vectors *vectors, struct cache *history,
                   struct arena *arena, struct error *error)
{
    struct steering_phase current = {.first_message = request->lineage.first_new_message};
    if (!resolve_scales(current.scales, request, vectors, error))
        return false;

    struct text recalled = recall(history, request, &current);
    const struct steering_phase *earlier = (const void *)recalled.bytes;
    size_t earlier_count = recalled.length / sizeof *earlier;
    *plan = (struct steering_plan){
        .phases = arena_alloc(arena, earlier_count + 1, sizeof *plan->phases),
        .runs = arena_alloc(arena, earlier_count + 1, sizeof *plan->runs),
    };
    if (!plan->phases || !plan->runs)
        return error_no_memory(error);

    for (size_t i = 0; i < earlier_count; i++)
        add_phase(plan, request, &earlier[i]);
    add_phase(plan, request, &current);
    plan->phases[0].first_message = 0;
    if (history && request->lineage.digest != 0)
        plan->note =
            (struct note){note_key(request, request->lineage.digest),
                          {(const char *)plan->phases, plan->count * sizeof *plan->phases}};
    return true;
}
