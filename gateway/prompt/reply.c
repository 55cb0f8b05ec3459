#include "gateway/prompt/reply.h"

#include <utf8proc.h>

static const char REASONING_OPENER[] = "<think>";
static const char REASONING_CLOSER[] = "</think>";
static const char REPLACEMENT_CHARACTER[] = "\xEF\xBF\xBD";

/* The bytes that one U+FFFD stands for: a lead byte and as many as it calls for. `*cut` tells
 * whether it calls for more than the text has. */
static size_t measure_fault(struct text text, bool *cut)
{
    size_t wanted = (size_t)utf8proc_utf8class[(unsigned char)text.bytes[0]];
    size_t length = 1;
    while (length < MIN(wanted, text.length) && continues_character(text.bytes[length]))
        length++;
    *cut = length == text.length && length < wanted;
    return length;
}

/* Returns the bytes used, which is all of them unless more may come to complete a character. */
static size_t decode(struct buffer *text, struct text bytes, bool more_may_come)
{
    size_t copied = 0;
    size_t at = 0;
    while (at < bytes.length) {
        struct text rest = {bytes.bytes + at, bytes.length - at};
        utf8proc_ssize_t length = utf8proc_iterate(
            (const uint8_t *)rest.bytes, (utf8proc_ssize_t)rest.length, &(utf8proc_int32_t){0});
        if (length > 0) {
            at += (size_t)length;
            continue;
        }
        bool cut;
        size_t fault_length = measure_fault(rest, &cut);
        if (cut && more_may_come)
            break;
        buffer_append(text, bytes.bytes + copied, at - copied);
        buffer_append_string(text, REPLACEMENT_CHARACTER);
        at += fault_length;
        copied = at;
    }
    buffer_append(text, bytes.bytes + copied, at - copied);
    return at;
}

void reply_decode(struct buffer *text, struct text bytes)
{
    decode(text, bytes, false);
}

static void drop_front(struct buffer *buffer, size_t length)
{
    if (length == 0)
        return;
    memmove(buffer->bytes, buffer->bytes + length, buffer->length - length);
    buffer_truncate(buffer, buffer->length - length);
}

static void release(struct reply *reply, struct buffer *to, size_t length)
{
    buffer_append(to, buffer_text(&reply->held).bytes, length);
    drop_front(&reply->held, length);
}

/* Where `wanted` first starts in `text`, whole or cut off by the end; else the text's length. */
static size_t find_start(struct text text, struct text wanted)
{
    size_t at = 0;
    while (at < text.length &&
           memcmp(text.bytes + at, wanted.bytes, MIN(wanted.length, text.length - at)) != 0)
        at++;
    return at;
}

/* Each step below returns whether it moved the reply to another place. */

static bool step_opening(struct reply *reply, bool last)
{
    struct text held = buffer_text(&reply->held);
    size_t padding = strspn(held.bytes, " \n");
    size_t compared = MIN(held.length - padding, strlen(REASONING_OPENER));
    bool agrees = memcmp(held.bytes + padding, REASONING_OPENER, compared) == 0;
    if (agrees && compared == strlen(REASONING_OPENER)) {
        drop_front(&reply->held, padding + compared);
        reply->place = REPLY_REASONING_START;
    } else if (!agrees || last) {
        reply->place = REPLY_CONTENT;
    }
    return reply->place != REPLY_OPENING;
}

static bool step_padding(struct reply *reply, enum reply_place next)
{
    drop_front(&reply->held, strspn(buffer_text(&reply->held).bytes, "\n"));
    if (reply->held.length == 0)
        return false;
    reply->place = next;
    return true;
}

static bool step_reasoning(struct reply *reply, bool last)
{
    struct text held = buffer_text(&reply->held);
    size_t closer = find_start(held, text_of(REASONING_CLOSER));
    bool closed = held.length - closer >= strlen(REASONING_CLOSER);
    size_t end = closer;
    while (end > 0 && held.bytes[end - 1] == '\n')
        end--;

    release(reply, &reply->reasoning, last && !closed ? held.length : end);
    if (closed) {
        drop_front(&reply->held, closer - end + strlen(REASONING_CLOSER));
        reply->place = REPLY_CONTENT_START;
    }
    return closed;
}

static bool step_content(struct reply *reply, bool last)
{
    struct text held = buffer_text(&reply->held);
    size_t safe_length = held.length;
    size_t stop_end = SIZE_MAX;
    for (size_t i = 0; i < reply->stop_count; i++) {
        const struct text *stop = &reply->stops[i];
        size_t start = find_start(held, *stop);
        size_t end = start + stop->length;
        /* The one that ends first wins, as it would if the bytes came one by one. */
        if (end <= held.length && end < stop_end) {
            reply->stop = stop;
            stop_end = end;
        }
        if (!last)
            safe_length = MIN(safe_length, start);
    }
    release(reply, &reply->content, reply->stop ? stop_end - reply->stop->length : safe_length);
    return false;
}

static bool step(struct reply *reply, bool last)
{
    switch (reply->place) {
    case REPLY_OPENING:
        return step_opening(reply, last);
    case REPLY_REASONING_START:
        return step_padding(reply, REPLY_REASONING);
    case REPLY_REASONING:
        return step_reasoning(reply, last);
    case REPLY_CONTENT_START:
        return step_padding(reply, REPLY_CONTENT);
    case REPLY_CONTENT:
        return step_content(reply, last);
    }
    return false;
}

static bool advance(struct reply *reply, bool last)
{
    if (!reply->stop) {
        drop_front(&reply->undecoded, decode(&reply->held, buffer_text(&reply->undecoded), !last));
        while (step(reply, last))
            continue;
    }
    return !(reply->undecoded.failed || reply->held.failed || reply->reasoning.failed ||
             reply->content.failed);
}

bool reply_feed(struct reply *reply, struct text bytes)
{
    buffer_append(&reply->undecoded, bytes.bytes, bytes.length);
    return advance(reply, false);
}

bool reply_finish(struct reply *reply)
{
    return advance(reply, true);
}

void reply_free(struct reply *reply)
{
    buffer_free(&reply->reasoning);
    buffer_free(&reply->content);
    buffer_free(&reply->undecoded);
    buffer_free(&reply->held);
}
