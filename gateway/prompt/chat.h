/* A conversation, as every dialect parses it and as the prompt is made from it. All is borrowed. */
#pragma once

#include <jansson.h>

#include "common/text.h"

enum role { ROLE_SYSTEM, ROLE_USER, ROLE_ASSISTANT, ROLE_TOOL };

struct tool_call {
    struct text id;
    struct text name;
    json_t *arguments; /* an object; or the client's string, if that held no object */
};

struct chat_message {
    enum role role;
    struct text content;      /* text parts are joined; absent only beside tool calls */
    struct text reasoning;    /* absent unless the client sent it back */
    struct text name;         /* may be absent */
    struct text tool_call_id; /* may be absent */
    const struct tool_call *tool_calls;
    size_t tool_call_count;
};

/* Where the prompt stops. */
enum chat_ending {
    ENDING_GENERATE,   /* after the template's generation prompt */
    ENDING_CLOSED,     /* after the last message, with no generation prompt */
    ENDING_CONTINUE,   /* inside the last message, after its text and any whitespace that ends it */
    ENDING_AWAIT_USER, /* after all that is the same whatever user message comes next */
    ENDING_AWAIT_TOOL, /* likewise for a tool result */
};

struct chat {
    const struct chat_message *messages;
    size_t message_count;
    json_t *tools;     /* an array in OpenAI's form, or NULL */
    json_t *variables; /* an object of further template variables, or NULL */
    enum chat_ending ending;
};

static inline bool chat_awaits(const struct chat *chat)
{
    return chat->ending == ENDING_AWAIT_USER || chat->ending == ENDING_AWAIT_TOOL;
}
