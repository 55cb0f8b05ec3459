#include "gateway/route/ahead.h"

enum habit { HABIT_UNKNOWN, HABIT_RETURNS_REASONING, HABIT_DROPS_REASONING };

static const char TOOL_CALL_OPENER[] = "<tool_call>";

static enum habit find_habit(const struct chat *chat)
{
    enum habit habit = HABIT_UNKNOWN;
    for (size_t i = 0; i < chat->message_count; i++) {
        if (chat->messages[i].reasoning.bytes)
            return HABIT_RETURNS_REASONING;
        if (chat->messages[i].role == ROLE_ASSISTANT)
            habit = HABIT_DROPS_REASONING;
    }
    return habit;
}

struct text ahead_join(struct text first, const struct buffer *second, struct arena *arena)
{
    size_t length = first.length + second->length;
    char *bytes = arena_alloc(arena, length + 1, 1);
    if (bytes && first.length > 0)
        memcpy(bytes, first.bytes, first.length);
    if (bytes && second->length > 0)
        memcpy(bytes + first.length, second->bytes, second->length);
    return (struct text){bytes, length};
}

static bool add_reply(struct chat *next, const struct chat *chat, const struct reply *reply,
                      bool with_reasoning, struct arena *arena)
{
    *next = *chat;
    next->message_count += chat->ending != ENDING_CONTINUE;
    struct chat_message *messages = arena_alloc(arena, next->message_count, sizeof *messages);
    if (!messages)
        return false;
    memcpy(messages, chat->messages, chat->message_count * sizeof *messages);
    next->messages = messages;

    struct chat_message *last = &messages[next->message_count - 1];
    if (chat->ending != ENDING_CONTINUE)
        last->role = ROLE_ASSISTANT;
    last->content = ahead_join(last->content, &reply->content, arena);
    if (with_reasoning && reply->reasoning.length > 0) {
        last->reasoning = ahead_join(last->reasoning, &reply->reasoning, arena);
        if (!last->reasoning.bytes)
            return false;
    }
    return last->content.bytes != NULL;
}

bool ahead_continuation(struct chat *next, const struct chat *chat, const struct reply *reply,
                        struct arena *arena)
{
    /* With no content yet, the reasoning is all that there is to continue. */
    bool with_reasoning = find_habit(chat) != HABIT_DROPS_REASONING || reply->content.length == 0;
    if (!add_reply(next, chat, reply, with_reasoning, arena))
        return false;
    next->ending = ENDING_CONTINUE;
    return true;
}

bool ahead_next_turn(struct chat *next, const struct chat *chat, const struct reply *reply,
                     struct arena *arena)
{
    /* Before a client has shown its habit: agents return reasoning, and chat pages do not. */
    enum habit habit = find_habit(chat);
    bool with_reasoning =
        habit == HABIT_RETURNS_REASONING || (habit == HABIT_UNKNOWN && chat->tools);
    if (!add_reply(next, chat, reply, with_reasoning, arena))
        return false;

    struct text content = buffer_text(&reply->content);
    bool calls_tool = chat->tools && memmem(content.bytes, content.length, TOOL_CALL_OPENER,
                                            strlen(TOOL_CALL_OPENER));
    next->ending = calls_tool ? ENDING_AWAIT_TOOL : ENDING_AWAIT_USER;
    return true;
}
