#include "worker/engine/sampler.h"

#include <math.h>
#include <stdlib.h>

struct tally {
    float bias;
    uint32_t reply_uses;
    bool seen; /* in the prompt or the reply */
};

static struct tally *tally_of(struct sampler *sampler, uint32_t token)
{
    if (sampler->places[token] == 0)
        sampler->places[token] = ++sampler->draw.adjustment_count;
    return &sampler->tallies[sampler->places[token] - 1];
}

/* Brings the token's adjustment into line with its tally. */
static void settle(struct sampler *sampler, uint32_t token)
{
    const struct sampling *sampling = &sampler->draw.sampling;
    const struct tally *tally = tally_of(sampler, token);
    float bias = tally->bias;
    if (tally->reply_uses > 0)
        bias -= sampling->presence_penalty + sampling->frequency_penalty * (float)tally->reply_uses;
    if (sampler->reply_count < sampler->min_tokens && model_card_stops_at(sampler->card, token))
        bias = -INFINITY;
    sampler->adjustments[tally - sampler->tallies] =
        (struct adjustment){token, tally->seen ? sampling->repetition_penalty : 1, bias};
}

static void settle_stop_tokens(struct sampler *sampler)
{
    for (uint32_t i = 0; i < sampler->card->stop_token_count; i++)
        settle(sampler, sampler->card->stop_tokens[i]);
}

static bool start_adjustments(struct sampler *sampler, const struct request *request,
                              uint32_t max_tokens)
{
    const struct model_card *card = sampler->card;
    size_t token_count = card->vocabulary.token_count;
    size_t capacity = MIN(token_count, (size_t)request->prompt_count + max_tokens +
                                           request->bias_count + card->stop_token_count);
    sampler->places = calloc(token_count, sizeof *sampler->places);
    sampler->adjustments = calloc(capacity, sizeof *sampler->adjustments);
    sampler->tallies = calloc(capacity, sizeof *sampler->tallies);
    sampler->draw.adjustments = sampler->adjustments;
    if (!sampler->places || !sampler->adjustments || !sampler->tallies)
        return false;

    for (uint32_t i = 0; request->sampling.repetition_penalty != 1 && i < request->prompt_count;
         i++) {
        tally_of(sampler, request->prompt[i])->seen = true;
        settle(sampler, request->prompt[i]);
    }
    for (uint32_t i = 0; i < request->bias_count; i++) {
        tally_of(sampler, request->biases[i].token)->bias = request->biases[i].score;
        settle(sampler, request->biases[i].token);
    }
    settle_stop_tokens(sampler);
    return true;
}

bool sampler_create(struct sampler *sampler, const struct request *request, uint32_t max_tokens,
                    const struct model_card *card)
{
    const struct sampling *sampling = &request->sampling;
    *sampler = (struct sampler){
        .draw = {.sampling = *sampling,
                 .logprobs = request->logprobs,
                 .top_count = request->logprobs
                                  ? MIN(request->top_logprobs, card->vocabulary.token_count)
                                  : 0},
        .seed = request->seed,
        .min_tokens = request->min_tokens,
        .card = card,
    };
    bool adjusts = sampling->repetition_penalty != 1 || sampling->presence_penalty != 0 ||
                   sampling->frequency_penalty != 0 || request->bias_count > 0 ||
                   request->min_tokens > 0;
    if (adjusts && !start_adjustments(sampler, request, max_tokens))
        return false;
    for (uint32_t i = 0; i < request->reply_count; i++)
        sampler_accept(sampler, request->reply[i]);
    return true;
}

void sampler_destroy(struct sampler *sampler)
{
    free(sampler->places);
    free(sampler->adjustments);
    free(sampler->tallies);
}

/* SplitMix64's output function: any change of the input changes each bit with even odds. */
static uint64_t scramble(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

struct draw sampler_draw(const struct sampler *sampler)
{
    struct draw draw = sampler->draw;
    draw.random =
        scramble(scramble(sampler->seed) + (sampler->reply_count + 1) * 0x9e3779b97f4a7c15);
    return draw;
}

void sampler_accept(struct sampler *sampler, uint32_t token)
{
    sampler->reply_count++;
    if (!sampler->places)
        return;
    struct tally *tally = tally_of(sampler, token);
    tally->seen = true;
    tally->reply_uses++;
    settle(sampler, token);
    if (sampler->reply_count == sampler->min_tokens)
        settle_stop_tokens(sampler);
}
