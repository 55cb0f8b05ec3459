/* From the bytes of generated tokens to the text that a client gets.
 *
 * Text only ever grows, is whole UTF-8, and does not depend on where the tokens were cut: what may
 * yet become a character, a marker or a stop string is held back. */
#pragma once

#include "common/buffer.h"

enum reply_place {
    REPLY_OPENING, /* at the start of a message, where the model may open a reasoning block */
    REPLY_REASONING_START,
    REPLY_REASONING,
    REPLY_CONTENT_START,
    REPLY_CONTENT,
};

/* Set the first three fields, and zero the rest. */
struct reply {
    enum reply_place place;   /* the _START ones drop the newlines that pad a marker */
    const struct text *stops; /* borrowed; none is empty; they act on the content only */
    size_t stop_count;

    struct buffer reasoning;
    struct buffer content;   /* without the stop string */
    const struct text *stop; /* the one that ended the reply; later bytes are ignored */

    struct buffer undecoded; /* the start of a character */
    struct buffer held;
};

/* Both are false when memory ran out. */
bool reply_feed(struct reply *reply, struct text bytes);
/* No more bytes will come, so this releases what was held back. */
bool reply_finish(struct reply *reply);
void reply_free(struct reply *reply);

static inline bool reply_is_reasoning(const struct reply *reply)
{
    return reply->place == REPLY_REASONING_START || reply->place == REPLY_REASONING;
}

static inline bool continues_character(char byte)
{
    return ((unsigned char)byte & 0xC0) == 0x80;
}

/* Appends `bytes`, with U+FFFD for each piece that is not UTF-8. */
void reply_decode(struct buffer *text, struct text bytes);
