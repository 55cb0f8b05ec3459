/* Neighbouring messages of one role are one turn, as they are to Anthropic. A turn gives a chat
 * message for each tool result, and then one for the rest. */
#include "gateway/api/anthropic/history.h"

#include "gateway/api/anthropic/passage.h"
#include "gateway/api/fields.h"

struct history {
    struct reading *reading;
    struct chat_message *messages;
    size_t message_count;
    struct tool_call *calls; /* of all the messages */
    size_t call_count;

    /* The turn that is being read. */
    struct passage content; /* has its role */
    struct passage reasoning;
    size_t first_message;
    size_t first_call;
};

static bool add_result(struct history *history, const struct param *block)
{
    struct chat_message *message = &history->messages[history->message_count++];
    struct param id = param_member(block, "tool_use_id");
    bool is_error = false;
    message->role = ROLE_TOOL;
    if (!param_required_text(id, &message->tool_call_id) ||
        !param_bool(param_member(block, "is_error"), &is_error))
        return false;

    struct passage content = {.role = ROLE_TOOL, .undescribed = history->content.undescribed};
    if (is_error) /* templates have no place for the flag */
        buffer_append_string(&content.text, "The call failed.");
    bool read = passage_add_content(&content, param_member(block, "content")) &&
                param_take_text(history->reading, &content.text, &message->content);
    message->images = content.images;
    buffer_free(&content.text);
    return read;
}

static bool add_call(struct history *history, const struct param *block)
{
    struct tool_call *call = &history->calls[history->call_count++];
    struct param name = param_member(block, "name");
    return param_required_text(name, &call->name) &&
           param_text(param_member(block, "id"), &call->id) &&
           fields_parse_arguments(&call->arguments, param_member(block, "input"));
}

static bool add_block(struct history *history, struct param block)
{
    struct param type = param_member(&block, "type");
    bool from_assistant = history->content.role == ROLE_ASSISTANT;
    if (history->content.role == ROLE_USER && param_is(type, "tool_result"))
        return add_result(history, &block);
    if (from_assistant && param_is(type, "tool_use"))
        return add_call(history, &block);
    if (from_assistant && param_is(type, "thinking"))
        return passage_add_string(&history->reasoning, param_member(&block, "thinking"));
    if (from_assistant && param_is(type, "redacted_thinking"))
        return true;
    return passage_add_block(&history->content, block);
}

static bool add_content(struct history *history, struct param content)
{
    if (!json_is_array(content.json))
        return passage_add_content(&history->content, content);
    for (size_t i = 0; i < json_array_size(content.json); i++) {
        if (!add_block(history, param_item(&content, i)))
            return false;
    }
    return true;
}

static bool end_turn(struct history *history)
{
    bool had_results = history->message_count > history->first_message;
    if (passage_is_empty(&history->content) &&
        (had_results || history->content.role == ROLE_SYSTEM))
        return true;

    struct chat_message *message = &history->messages[history->message_count++];
    *message = (struct chat_message){
        .role = history->content.role,
        .tool_calls = &history->calls[history->first_call],
        .tool_call_count = history->call_count - history->first_call,
        .images = history->content.images,
    };
    history->content.images = NULL;
    return param_take_text(history->reading, &history->content.text, &message->content) &&
           (passage_is_empty(&history->reasoning) ||
            param_take_text(history->reading, &history->reasoning.text, &message->reasoning));
}

static bool add_message(struct history *history, struct param item)
{
    struct param content = param_member(&item, "content");
    enum role role = history->content.role;
    if (!param_required_object(item) ||
        !fields_parse_role(&role, param_member(&item, "role"), false) ||
        (role != ROLE_SYSTEM && !param_require(content)))
        return false;
    if (role != history->content.role) {
        if (!end_turn(history))
            return false;
        history->content.role = role;
        history->first_message = history->message_count;
        history->first_call = history->call_count;
    }
    return add_content(history, content);
}

/* The system prompt and each message can end a turn, and each block can be a result or a call. */
static bool make_room(struct history *history, struct param list)
{
    size_t count = 1 + json_array_size(list.json);
    for (size_t i = 0; i < json_array_size(list.json); i++)
        count += json_array_size(json_object_get(json_array_get(list.json, i), "content"));
    history->messages = param_alloc(list, count, sizeof *history->messages);
    history->calls = param_alloc(list, count, sizeof *history->calls);
    return history->messages && history->calls;
}

static bool add_all(struct history *history, struct param system, struct param list)
{
    if (!param_require(list) || !param_array(list, MAX_MESSAGES))
        return false;
    if (!make_room(history, list) || !add_content(history, system))
        return false;
    for (size_t i = 0; i < json_array_size(list.json); i++) {
        if (!add_message(history, param_item(&list, i)))
            return false;
    }
    if (!end_turn(history))
        return false;
    return (json_array_size(list.json) > 0 && history->message_count > 0) ||
           param_refuse(list, "must not be empty");
}

bool history_parse(struct chat *chat, const struct param *body, json_t *deferred)
{
    struct history history = {
        .reading = body->reading,
        .content = {.role = ROLE_SYSTEM, .undescribed = deferred},
        .reasoning = {.role = ROLE_ASSISTANT},
    };
    bool parsed = add_all(&history, param_member(body, "system"), param_member(body, "messages"));
    buffer_free(&history.content.text);
    buffer_free(&history.reasoning.text);
    if (!parsed)
        return false;

    const struct chat_message *last = &history.messages[history.message_count - 1];
    bool unfinished = last->role == ROLE_ASSISTANT && last->tool_call_count == 0;
    chat->messages = history.messages;
    chat->message_count = history.message_count;
    chat->ending = unfinished ? ENDING_CONTINUE : ENDING_GENERATE;
    return true;
}
