/* Neighbouring messages of one role are one turn, as they are to Anthropic. A turn gives a chat
 * message for each tool result, and then one for the rest. A string and a block with the same text
 * give the same prompt, because clients switch between them to carry a cache marker. */
#include "gateway/api/anthropic/history.h"

#include <ctype.h>

#include "gateway/api/fields.h"

#define BILLING_HEADER "x-anthropic-billing-header:"

enum { MAX_MESSAGES = 100000 };

struct history {
    struct reading *reading;
    struct chat_message *messages;
    size_t message_count;
    struct tool_call *calls; /* of all the messages */
    size_t call_count;

    /* The turn that is being read. */
    enum role role;
    struct buffer content;
    struct buffer reasoning;
    size_t first_message;
    size_t first_call;
};

static bool is_blank(char byte)
{
    return isspace((unsigned char)byte);
}

/* Claude Code opens its system prompt with a header whose values differ between conversations, so
 * no two would share anything. It is the name and then pairs such as "cch=1f2e3;". */
static struct text without_billing_header(struct text text)
{
    size_t at = strlen(BILLING_HEADER);
    if (text.length < at || memcmp(text.bytes, BILLING_HEADER, at) != 0)
        return text;
    for (bool in_header = true; in_header;) {
        while (at < text.length && text.bytes[at] == ' ')
            at++;
        size_t end = at;
        while (end < text.length && !is_blank(text.bytes[end]) && text.bytes[end] != ';')
            end++;
        in_header = memchr(text.bytes + at, '=', end - at) != NULL;
        if (in_header)
            at = end + (end < text.length && text.bytes[end] == ';');
    }
    while (at < text.length && is_blank(text.bytes[at]))
        at++;
    return (struct text){text.bytes + at, text.length - at};
}

/* A client's blocks are paragraphs. The assistant's are pieces of what the model wrote. */
static void append_text(struct buffer *out, struct text text, enum role role)
{
    if (role == ROLE_SYSTEM)
        text = without_billing_header(text);
    if (role != ROLE_ASSISTANT && out->length > 0 && text.length > 0)
        buffer_append_string(out, "\n\n");
    buffer_append(out, text.bytes, text.length);
}

static bool read_string(struct buffer *out, struct param value, enum role role)
{
    struct text text = text_of("");
    if (!param_text(value, &text))
        return false;
    append_text(out, text, role);
    return true;
}

static bool read_required(struct buffer *out, struct param value, enum role role)
{
    return param_require(value) && read_string(out, value, role);
}

static bool check_content(struct param content)
{
    return !content.json || json_is_string(content.json) || json_is_array(content.json) ||
           param_refuse(content, "must be a string or an array of blocks");
}

static bool read_content(struct buffer *out, struct param content, enum role role);

/* To refuse what a tool returned would end its conversation for good, so the model is told. */
static bool read_media(struct buffer *out, struct param type, enum role role)
{
    if (role != ROLE_TOOL)
        return param_refuse(type, "images and documents other than text are not supported");
    append_text(out, text_of("[An image or a file was left out: only text can be read.]"), role);
    return true;
}

static bool read_document(struct buffer *out, const struct param *block, enum role role)
{
    struct param source = param_member(block, "source");
    struct param type = param_member(&source, "type");
    if (!param_is(type, "text") && !param_is(type, "content"))
        return read_media(out, type, role);
    struct param content = param_member(&source, param_is(type, "text") ? "data" : "content");
    return read_string(out, param_member(block, "title"), role) &&
           read_string(out, param_member(block, "context"), role) && param_require(content) &&
           read_content(out, content, role);
}

/* Any block that stands for text. */
static bool read_block(struct buffer *out, struct param block, enum role role)
{
    struct param type = param_member(&block, "type");
    if (!param_require(block) || !param_object(block))
        return false;
    if (param_is(type, "text"))
        return read_required(out, param_member(&block, "text"), role);
    if (param_is(type, "tool_reference"))
        return read_required(out, param_member(&block, "tool_name"), role);
    if (param_is(type, "search_result"))
        return read_string(out, param_member(&block, "title"), role) &&
               read_string(out, param_member(&block, "source"), role) &&
               read_content(out, param_member(&block, "content"), role);
    if (param_is(type, "document"))
        return read_document(out, &block, role);
    if (param_is(type, "image"))
        return read_media(out, type, role);
    return param_refuse(type, "must be text, document or search_result; tool_result from the user; "
                              "or thinking or tool_use from the assistant");
}

static bool read_content(struct buffer *out, struct param content, enum role role)
{
    if (!check_content(content))
        return false;
    if (!json_is_array(content.json))
        return read_string(out, content, role);
    for (size_t i = 0; i < json_array_size(content.json); i++) {
        if (!read_block(out, param_item(&content, i), role))
            return false;
    }
    return true;
}

/* Leaves the buffer empty. */
static bool take_text(struct history *history, struct buffer *buffer, struct text *text)
{
    struct param anywhere = {.reading = history->reading};
    *text = buffer_text(buffer);
    bool taken =
        buffer->failed ? failure_no_memory(history->reading->failure) : param_copy(anywhere, text);
    buffer_free(buffer);
    return taken;
}

static bool add_result(struct history *history, const struct param *block)
{
    struct chat_message *message = &history->messages[history->message_count++];
    struct param id = param_member(block, "tool_use_id");
    bool is_error = false;
    message->role = ROLE_TOOL;
    if (!param_require(id) || !param_text(id, &message->tool_call_id) ||
        !param_bool(param_member(block, "is_error"), &is_error))
        return false;

    struct buffer content = {0};
    if (is_error) /* templates have no place for the flag */
        buffer_append_string(&content, "The call failed.");
    bool read = read_content(&content, param_member(block, "content"), ROLE_TOOL) &&
                take_text(history, &content, &message->content);
    buffer_free(&content);
    return read;
}

static bool add_call(struct history *history, const struct param *block)
{
    struct tool_call *call = &history->calls[history->call_count++];
    struct param name = param_member(block, "name");
    return param_require(name) && param_text(name, &call->name) &&
           param_text(param_member(block, "id"), &call->id) &&
           fields_parse_arguments(&call->arguments, param_member(block, "input"));
}

static bool add_block(struct history *history, struct param block)
{
    struct param type = param_member(&block, "type");
    bool from_assistant = history->role == ROLE_ASSISTANT;
    if (history->role == ROLE_USER && param_is(type, "tool_result"))
        return add_result(history, &block);
    if (from_assistant && param_is(type, "tool_use"))
        return add_call(history, &block);
    if (from_assistant && param_is(type, "thinking"))
        return read_required(&history->reasoning, param_member(&block, "thinking"), history->role);
    if (from_assistant && param_is(type, "redacted_thinking"))
        return true;
    return read_block(&history->content, block, history->role);
}

static bool add_content(struct history *history, struct param content)
{
    if (!json_is_array(content.json))
        return read_content(&history->content, content, history->role);
    for (size_t i = 0; i < json_array_size(content.json); i++) {
        if (!add_block(history, param_item(&content, i)))
            return false;
    }
    return true;
}

static bool end_turn(struct history *history)
{
    bool had_results = history->message_count > history->first_message;
    bool empty = history->content.length == 0 && !history->content.failed;
    if (empty && (had_results || history->role == ROLE_SYSTEM))
        return true;

    struct chat_message *message = &history->messages[history->message_count++];
    *message = (struct chat_message){
        .role = history->role,
        .tool_calls = &history->calls[history->first_call],
        .tool_call_count = history->call_count - history->first_call,
    };
    bool has_reasoning = history->reasoning.length > 0 || history->reasoning.failed;
    return take_text(history, &history->content, &message->content) &&
           (!has_reasoning || take_text(history, &history->reasoning, &message->reasoning));
}

static bool parse_role(enum role *role, struct param value)
{
    if (param_is(value, "user"))
        *role = ROLE_USER;
    else if (param_is(value, "assistant"))
        *role = ROLE_ASSISTANT;
    else if (param_is(value, "system") || param_is(value, "developer"))
        *role = ROLE_SYSTEM;
    else
        return param_refuse(value, "must be user, assistant or system");
    return true;
}

static bool add_message(struct history *history, struct param item)
{
    struct param content = param_member(&item, "content");
    enum role role = history->role;
    if (!param_require(item) || !param_object(item) ||
        !parse_role(&role, param_member(&item, "role")) || !param_require(content))
        return false;
    if (role != history->role) {
        if (!end_turn(history))
            return false;
        history->role = role;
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

bool history_parse(struct chat *chat, const struct param *body)
{
    struct history history = {.reading = body->reading, .role = ROLE_SYSTEM};
    bool parsed = add_all(&history, param_member(body, "system"), param_member(body, "messages"));
    buffer_free(&history.content);
    buffer_free(&history.reasoning);
    if (!parsed)
        return false;

    const struct chat_message *last = &history.messages[history.message_count - 1];
    bool unfinished = last->role == ROLE_ASSISTANT && last->tool_call_count == 0;
    chat->messages = history.messages;
    chat->message_count = history.message_count;
    chat->ending = unfinished ? ENDING_CONTINUE : ENDING_GENERATE;
    return true;
}
