/* A request's side of choosing tokens: its penalties and its randomness. The backend does the rest.
 * A draw depends only on the request and the reply so far, however the sequence got there. */
#pragma once

#include "proto/message.h"
#include "worker/backend/operations.h"

struct sampler {
    struct draw draw; /* but for `random` */
    uint64_t seed;
    uint32_t min_tokens;
    uint32_t reply_count;
    const struct model_card *card;

    uint32_t
        *places; /* [vocabulary]: 1 + a token's index in the arrays below; NULL if not needed */
    struct adjustment *adjustments;
    struct tally *tallies;
};

/* The request's tokens are in the vocabulary, and the reply will have at most `max_tokens`. False
 * when memory ran out. Destroy it either way. */
bool sampler_create(struct sampler *sampler, const struct request *request, uint32_t max_tokens,
                    const struct model_card *card);
void sampler_destroy(struct sampler *sampler);

/* For the reply's next token. Valid until that is accepted. */
struct draw sampler_draw(const struct sampler *sampler);
void sampler_accept(struct sampler *sampler, uint32_t token);
