/* What the user of `dogear chat` types: through a line editor on a terminal, else line by line. */
#pragma once

#include <histedit.h>
#include <signal.h>

#include "common/buffer.h"
#include "common/error.h"

/* Set by Ctrl-C, if there is an editor. Each call of chat_input_next leaves it clear. */
extern volatile sig_atomic_t chat_interrupted;

/* Starts zeroed, which reads standard input with no editor. */
struct chat_input {
    EditLine *editor;
    History *history; /* is never written to a file */
    char *line;
    size_t line_capacity;
    bool continued; /* the message has a line already */
};

/* Makes an editor if there is a terminal. Close the input whether or not this succeeds. */
bool chat_input_open(struct chat_input *input, struct error *error);
void chat_input_close(struct chat_input *input);

/* Replaces `message` with the next. Lines that end in a backslash, or that were pasted together,
 * are one message. False at the end of the input. */
bool chat_input_next(struct chat_input *input, struct buffer *message);
/* Appends all the lines that are left. */
void chat_input_rest(struct chat_input *input, struct buffer *message);
