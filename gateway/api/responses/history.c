/* The items of a request, with those of stored responses in place of their ids. */
#include "gateway/api/fields.h"
#include "gateway/api/responses/output.h"
#include "gateway/api/responses/request.h"
#include "gateway/api/responses/store.h"

static json_t *load_items(struct param blamed, struct text id, enum item_span span)
{
    struct reading *reading = blamed.reading;
    struct response_key key = {reading->caller->tenant, id};
    json_t *items = response_store_items(reading->responses, key, span, &reading->document_bytes,
                                         reading->failure);
    if (!items && reading->failure->kind == FAILURE_NOT_FOUND) {
        param_blame(blamed, "%s", reading->failure->message);
        reading->failure->kind = FAILURE_UNKNOWN_RESPONSE;
    }
    return items && param_keep(blamed, items) ? items : NULL;
}

/* Replaces an item that only names one of a stored response's output. */
static bool resolve_reference(struct param item)
{
    struct param type = param_member(&item, "type");
    struct param id = param_member(&item, "id");
    bool bare = id.json && !type.json && !param_member(&item, "role").json;
    struct text name = {0};
    char owner[RESPONSE_ID_BYTES];
    if (!bare && !param_is(type, "item_reference"))
        return true;
    if (!param_required_text(id, &name))
        return false;

    json_t *output = NULL;
    if (responses_find_owner(owner, name) &&
        !(output = load_items(id, text_of(owner), ITEMS_OUTPUT)))
        return false;
    for (size_t i = 0; i < json_array_size(output); i++) {
        json_t *candidate = json_array_get(output, i);
        if (json_equal(json_object_get(candidate, "id"), id.json))
            return json_array_set(item.parent->json, item.index, candidate) == 0;
    }
    return param_refuse(id, "must name an item in the output of a stored response");
}

/* Leaves an array of whole items in `input`. */
static bool expand_input(struct param *input)
{
    if (json_is_string(input->json)) {
        input->json = json_pack("[{ss sO}]", "role", "user", "content", input->json);
        return param_keep(*input, input->json);
    }
    if (input->json && !json_is_array(input->json))
        return param_refuse(*input, "must be a string or an array of items");
    if (!param_array(*input, MAX_MESSAGES))
        return false;
    for (size_t i = 0; i < json_array_size(input->json); i++) {
        if (!resolve_reference(param_item(input, i)))
            return false;
    }
    return true;
}

/* Turns the id of a previous response into all its items. */
static bool expand_history(struct param *history)
{
    struct text id = {0};
    if (!param_text(*history, &id))
        return false;
    if (id.length == 0)
        return param_keep(*history, history->json = json_array());
    history->json = load_items(*history, id, ITEMS_ALL);
    return history->json;
}

bool responses_find_items(struct item_lists *lists, const struct param *body)
{
    struct response_state *state = body->reading->dialect_state;
    *lists = (struct item_lists){param_member(body, "previous_response_id"),
                                 param_member(body, "input")};
    if (!expand_history(&lists->history) || !expand_input(&lists->input))
        return false;
    state->input = json_copy(lists->history.json);
    if (!param_keep(*body, state->input))
        return false;
    return !lists->input.json || json_array_extend(state->input, lists->input.json) == 0 ||
           failure_no_memory(body->reading->failure);
}
