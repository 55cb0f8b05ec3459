/* The fields that both of OpenAI's dialects take, with the names that vLLM and llama-server add. */
#include "gateway/api/openai.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { MAX_SALT_BYTES = 1024 };

bool openai_refuse_field(const struct param *body, const char *key)
{
    struct param value = param_member(body, key);
    bool inert = !value.json || json_is_false(value.json) || param_is(value, "") ||
                 (json_is_array(value.json) && json_array_size(value.json) == 0);
    return inert || param_refuse(value, "is not supported");
}

/* Ignoring one of these would give a reply that means something else than was asked. */
static bool refuse_constraints(const struct param *body)
{
    static const char *const keys[] = {
        "grammar",         "json_schema",     "structured_outputs", "guided_json",
        "guided_regex",    "guided_choice",   "guided_grammar",     "echo",
        "prompt_logprobs", "use_beam_search", "stop_token_ids",     "allowed_token_ids",
        "bad_words",
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        if (!openai_refuse_field(body, keys[i]))
            return false;
    }
    struct param format = param_member(body, "response_format");
    if (format.json && !param_is(param_member(&format, "type"), "text"))
        return param_refuse(format, "only {\"type\": \"text\"} is supported");
    return true;
}

static bool parse_sampling(struct sampling *sampling, const struct param *body)
{
    struct param top_k = param_member(body, "top_k");
    if (json_number_value(top_k.json) == -1) /* vLLM's spelling of "off" */
        sampling->top_k = 0;
    else if (!param_count(top_k, 0, UINT32_MAX, &sampling->top_k))
        return false;
    if (!param_float(param_member(body, "top_p"), 0, 1, &sampling->top_p))
        return false;
    if (sampling->top_p == 0) { /* the smallest nucleus is the likeliest token */
        sampling->top_p = 1;
        sampling->top_k = 1;
    }
    return param_float(param_member(body, "temperature"), 0, 100, &sampling->temperature) &&
           param_float(param_member(body, "min_p"), 0, 1, &sampling->min_p) &&
           param_float(param_member(body, "presence_penalty"), -2, 2,
                       &sampling->presence_penalty) &&
           param_float(param_member(body, "frequency_penalty"), -2, 2,
                       &sampling->frequency_penalty) &&
           param_float(param_member(body, "repeat_penalty"), 0.01, 100,
                       &sampling->repetition_penalty) &&
           param_float(param_member(body, "repetition_penalty"), 0.01, 100,
                       &sampling->repetition_penalty);
}

static bool parse_seed(uint64_t *seed, struct param value)
{
    double real = json_real_value(value.json);
    if (json_is_integer(value.json))
        *seed = (uint64_t)json_integer_value(value.json);
    else if (json_is_real(value.json) && real == floor(real)) /* as those past 63 bits arrive */
        *seed = (uint64_t)fmod(fabs(real), 0x1p64);
    else if (value.json)
        return param_refuse(value, "must be an integer");
    return true;
}

static bool parse_biases(struct request *request, struct param object)
{
    struct token_score *biases = param_alloc(object, json_object_size(object.json), sizeof *biases);
    if (!biases || !param_object(object))
        return false;
    request->biases = biases;

    uint32_t token_count = object.reading->model->card.vocabulary.token_count;
    const char *key;
    json_t *member;
    json_object_foreach (object.json, key, member) {
        struct param bias = param_member(&object, key);
        struct token_score *slot = &biases[request->bias_count++];
        char *end;
        unsigned long token = strtoul(key, &end, 10);
        if (!isdigit((unsigned char)key[0]) || *end != '\0' || token >= token_count)
            return param_refuse(bias, "the key must be a token id below %u", token_count);
        slot->token = (uint32_t)token;
        if (!param_float(bias, -100, 100, &slot->score))
            return false;
    }
    return true;
}

static bool knows_vector(const struct served_model *model, const char *name)
{
    for (uint32_t i = 0; i < model->steering_count; i++) {
        if (text_is(model->steering[i].name, name))
            return true;
    }
    return false;
}

static bool parse_steering(struct request *request, struct param object)
{
    struct steering_scale *scales =
        param_alloc(object, json_object_size(object.json), sizeof *scales);
    if (!scales || !param_object(object))
        return false;
    request->steering = scales;

    const char *key;
    json_t *member;
    json_object_foreach (object.json, key, member) {
        struct param scale = param_member(&object, key);
        if (!scale.json)
            continue;
        if (!knows_vector(object.reading->model, key))
            return param_refuse(scale, "the server has no control vector of this name");
        struct steering_scale *slot = &scales[request->steering_count++];
        slot->name = text_of(key);
        if (!param_float(scale, -1000, 1000, &slot->scale))
            return false;
    }
    return true;
}

static bool parse_stops(struct completion *completion, struct param value)
{
    bool single = json_is_string(value.json);
    if (!single && value.json && !json_is_array(value.json))
        return param_refuse(value, "must be a string or an array of strings");
    size_t count = single ? 1 : json_array_size(value.json);
    struct text *stops = param_alloc(value, MAX_STOPS, sizeof *stops);
    if (!stops || (!single && !param_array(value, MAX_STOPS)))
        return false;
    completion->stops = stops;

    for (size_t i = 0; i < count; i++) {
        struct param item = single ? value : param_item(&value, i);
        struct text stop = {0};
        if (!param_text(item, &stop))
            return false;
        if (stop.length > MAX_STOP_BYTES)
            return param_refuse(item, "must have at most %d bytes", MAX_STOP_BYTES);
        if (stop.length > 0) /* a form's blank field */
            stops[completion->stop_count++] = stop;
    }
    return true;
}

static bool parse_lengths(struct request *request, const struct param *body)
{
    struct param min_tokens = param_member(body, "min_tokens");
    if (!param_count(param_member(body, "max_tokens"), 0, UINT32_MAX, &request->max_tokens) ||
        !param_count(param_member(body, "max_completion_tokens"), 0, UINT32_MAX,
                     &request->max_tokens) ||
        !param_count(min_tokens, 0, UINT32_MAX, &request->min_tokens))
        return false;
    if (request->min_tokens > request->max_tokens)
        return param_refuse(min_tokens, "must not exceed max_tokens, which is %u",
                            request->max_tokens);
    return param_bool(param_member(body, "ignore_eos"), &request->ignore_eos);
}

static bool parse_caching(struct request *request, const struct param *body)
{
    struct param salt = param_member(body, "cache_salt");
    bool cache_prompt = true;
    if (!param_text(salt, &request->salt) ||
        !param_bool(param_member(body, "cache_prompt"), &cache_prompt))
        return false;
    if (request->salt.length > MAX_SALT_BYTES)
        return param_refuse(salt, "must have at most %d bytes", MAX_SALT_BYTES);
    request->skip_cache = !cache_prompt;
    return true;
}

bool openai_parse_options(struct completion *completion, const struct param *body)
{
    struct request *request = &completion->request;
    struct param stream_options = param_member(body, "stream_options");
    return refuse_constraints(body) && param_text(param_member(body, "model"), &(struct text){0}) &&
           parse_sampling(&request->sampling, body) &&
           parse_seed(&request->seed, param_member(body, "seed")) &&
           parse_biases(request, param_member(body, "logit_bias")) &&
           parse_steering(request, param_member(body, "steering")) &&
           parse_stops(completion, param_member(body, "stop")) && parse_lengths(request, body) &&
           parse_caching(request, body) &&
           param_count(param_member(body, "n"), 1, MAX_CHOICES, &completion->choices_per_prompt) &&
           param_bool(param_member(body, "stream"), &completion->stream) &&
           param_object(stream_options) &&
           param_bool(param_member(&stream_options, "include_usage"), &completion->stream_usage);
}
