#include "gateway/api/openai/messages.h"

#include "gateway/api/fields.h"
#include "gateway/api/images.h"

static bool parse_part(struct chat_message *message, struct buffer *joined, struct param part)
{
    struct param type = param_member(&part, "type");
    struct param text = param_member(&part, param_is(type, "refusal") ? "refusal" : "text");
    struct param image = param_member(&part, "image_url");
    bool textual = param_is(type, "text") || param_is(type, "refusal");
    struct text piece = text_of(UNREADABLE_RESULT);
    if (!param_required_object(part))
        return false;
    if (param_is(type, "image_url"))
        return images_add_url(message, joined, type,
                              json_is_object(image.json) ? param_member(&image, "url") : image);
    if (!textual && (message->role != ROLE_TOOL || !type.json))
        return param_refuse(type,
                            "must be \"text\" or \"image_url\": audio and files are not supported");
    if (textual && !param_required_text(text, &piece))
        return false;
    buffer_append(joined, piece.bytes, piece.length);
    return true;
}

/* Nothing goes between parts, as in the templates that take parts themselves. */
static bool parse_content(struct chat_message *message, struct param value)
{
    struct text *content = &message->content;
    if (!value.json || json_is_string(value.json))
        return param_text(value, content);
    if (!json_is_array(value.json))
        return param_refuse(value, "must be a string or an array of parts");

    struct buffer joined = {0};
    bool parsed = true;
    for (size_t i = 0; parsed && i < json_array_size(value.json); i++)
        parsed = parse_part(message, &joined, param_item(&value, i));
    parsed = parsed && param_take_text(value.reading, &joined, content);
    buffer_free(&joined);
    return parsed;
}

/* Finds `function` in a tool or a call. */
static bool find_function(struct param *function, const struct param *holder)
{
    struct param type = param_member(holder, "type");
    *function = param_member(holder, "function");
    if (!param_required_object(*holder))
        return false;
    if (type.json && !param_is(type, "function"))
        return param_refuse(type, "must be \"function\"");
    return param_required_object(*function);
}

static bool parse_tool_calls(struct chat_message *message, struct param list)
{
    size_t count = json_array_size(list.json);
    struct tool_call *calls = param_alloc(list, count, sizeof *calls);
    if (!calls || !param_array(list, SIZE_MAX))
        return false;
    if (count > 0 && message->role != ROLE_ASSISTANT)
        return param_refuse(list, "only an assistant message can have them");

    for (size_t i = 0; i < count; i++) {
        struct param item = param_item(&list, i);
        struct param function;
        if (!find_function(&function, &item) ||
            !param_required_text(param_member(&function, "name"), &calls[i].name) ||
            !param_text(param_member(&item, "id"), &calls[i].id) ||
            !fields_parse_arguments(&calls[i].arguments, param_member(&function, "arguments")))
            return false;
    }
    message->tool_calls = calls;
    message->tool_call_count = count;
    return true;
}

static bool parse_message(struct chat_message *message, struct param item)
{
    struct param content = param_member(&item, "content");
    if (!param_required_object(item) ||
        !fields_parse_role(&message->role, param_member(&item, "role"), true) ||
        !parse_content(message, content) ||
        !param_text(param_member(&item, "name"), &message->name) ||
        !param_text(param_member(&item, "tool_call_id"), &message->tool_call_id) ||
        !parse_tool_calls(message, param_member(&item, "tool_calls")) ||
        !fields_refuse(&item, "function_call") || !fields_refuse(&item, "audio"))
        return false;
    if (message->role == ROLE_SYSTEM || message->role == ROLE_USER)
        return param_require(content);

    /* A tool may return nothing, and a reply may end while it is reasoning. */
    if (!content.json && message->tool_call_count == 0)
        message->content = text_of("");
    if (message->role == ROLE_TOOL)
        return true;
    return param_text(param_member(&item, "reasoning_content"), &message->reasoning) &&
           param_text(param_member(&item, "reasoning"), &message->reasoning);
}

static bool parse_messages(struct chat *chat, struct param list)
{
    if (!param_require(list) || !param_array(list, MAX_MESSAGES))
        return false;
    size_t count = json_array_size(list.json);
    if (count == 0)
        return param_refuse(list, "must not be empty");
    struct chat_message *messages = param_alloc(list, count, sizeof *messages);
    if (!messages)
        return false;
    for (size_t i = 0; i < count; i++) {
        if (!parse_message(&messages[i], param_item(&list, i)))
            return false;
    }
    chat->messages = messages;
    chat->message_count = count;
    return true;
}

static bool parse_tools(struct chat *chat, struct param list)
{
    size_t count = json_array_size(list.json);
    struct tool *tools = param_alloc(list, count, sizeof *tools);
    if (!tools || !param_array(list, SIZE_MAX))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct param item = param_item(&list, i);
        struct param function;
        if (!find_function(&function, &item) ||
            !fields_parse_tool(&tools[i], &function, "parameters"))
            return false;
        tools[i].definition = item.json;
    }
    chat->tools = tools;
    chat->tool_count = count;
    return true;
}

static bool parse_ending(struct chat *chat, const struct param *body)
{
    const struct chat_message *last = &chat->messages[chat->message_count - 1];
    struct param asked = param_member(body, "continue_final_message");
    struct param generation_prompt = param_member(body, "add_generation_prompt");
    bool generates = true;
    if (!param_bool(generation_prompt, &generates))
        return false;

    /* llama-server also takes the name of the part to continue, which the message itself tells. */
    bool named = param_is(asked, "content") || param_is(asked, "reasoning_content");
    bool unfinished = last->role == ROLE_ASSISTANT && last->tool_call_count == 0;
    bool continues = named || (unfinished && !generation_prompt.json);
    if (!named && !param_bool(asked, &continues))
        return false;
    if (continues && json_is_true(generation_prompt.json))
        return param_refuse(asked, "cannot be combined with add_generation_prompt: true");
    if (continues && !unfinished)
        return param_refuse(asked, "the last message must be the assistant's, with no tool calls");

    if (continues)
        chat->ending = ENDING_CONTINUE;
    else
        chat->ending = generates ? ENDING_GENERATE : ENDING_CLOSED;
    return true;
}

bool openai_parse_chat(struct chat *chat, const struct param *body)
{
    return parse_messages(chat, param_member(body, "messages")) &&
           parse_tools(chat, param_member(body, "tools")) && fields_parse_variables(chat, body) &&
           fields_parse_effort(chat, param_member(body, "reasoning_effort")) &&
           parse_ending(chat, body) && fields_refuse(body, "functions") &&
           fields_refuse(body, "chat_template");
}
