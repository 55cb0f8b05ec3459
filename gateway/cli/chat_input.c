#include "gateway/cli/chat_input.h"

#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000 };

volatile sig_atomic_t chat_interrupted;

static void on_interrupt(UNUSED int number)
{
    chat_interrupted = true;
}

static const char *give_prompt(EditLine *editor)
{
    const struct chat_input *input;
    el_get(editor, EL_CLIENTDATA, &input);
    return input->continued ? ". " : "> ";
}

bool chat_input_open(struct chat_input *input, struct error *error)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO))
        return true;
    /* Replies are UTF-8 whatever the locale, and in "C" the editor would drop all but ASCII. */
    setlocale(LC_CTYPE, "C.UTF-8");
    input->history = history_init();
    input->editor = el_init("dogear", stdin, stderr, stderr);
    if (!input->history || !input->editor)
        return error_no_memory(error);

    history(input->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    history(input->history, &(HistEvent){0}, H_SETUNIQUE, true);
    el_set(input->editor, EL_HIST, history, input->history);
    el_set(input->editor, EL_CLIENTDATA, input);
    el_set(input->editor, EL_PROMPT, give_prompt);
    el_set(input->editor, EL_EDITOR, "emacs");
    el_set(input->editor, EL_SIGNAL, true);
    el_set(input->editor, EL_BIND, "^I", "ed-insert", NULL); /* pasted code has tabs */
    el_set(input->editor, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(input->editor, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(input->editor, EL_BIND, "\\e[3~", "ed-delete-next-char", NULL);
    el_source(input->editor, NULL);
    /* Without SA_RESTART, so that it ends the editor's read. */
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt}, NULL);
    return true;
}

void chat_input_close(struct chat_input *input)
{
    if (input->editor)
        el_end(input->editor);
    if (input->history)
        history_end(input->history);
    free(input->line);
}

/* Without its ending. Absent at the end of the input, and after Ctrl-C. */
static struct text read_line(struct chat_input *input)
{
    struct text line = {0};
    if (input->editor) {
        const char *typed = el_gets(input->editor, &(int){0});
        line = typed ? text_of(typed) : line;
    } else {
        ssize_t length = getline(&input->line, &input->line_capacity, stdin);
        line = length > 0 ? (struct text){input->line, (size_t)length} : line;
    }
    if (!line.bytes)
        return line;

    line = text_after(line, BYTE_ORDER_MARK);
    line.length -= line.length > 0 && line.bytes[line.length - 1] == '\n';
    line.length -= line.length > 0 && line.bytes[line.length - 1] == '\r';
    return line;
}

/* Nobody types so fast that more is there the moment that a line ends. */
static bool is_being_pasted(const struct chat_input *input)
{
    return input->editor && poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0;
}

static bool read_message(struct chat_input *input, struct buffer *message)
{
    buffer_truncate(message, 0);
    for (input->continued = false;; input->continued = true) {
        struct text line = read_line(input);
        if (!line.bytes)
            return input->continued;
        bool pasted = is_being_pasted(input);
        bool escaped = !pasted && line.length > 0 && line.bytes[line.length - 1] == '\\';
        buffer_append(message, line.bytes, line.length - escaped);
        if (!escaped && !pasted)
            return true;
        buffer_append_string(message, "\n");
    }
}

bool chat_input_next(struct chat_input *input, struct buffer *message)
{
    bool read;
    do {
        chat_interrupted = false;
        read = read_message(input, message);
        if (input->editor && (chat_interrupted || !read))
            fputc('\n', stderr);
    } while (chat_interrupted);
    if (read && input->history && message->length > 0)
        history(input->history, &(HistEvent){0}, H_ENTER, message->bytes);
    return read;
}

void chat_input_rest(struct chat_input *input, struct buffer *message)
{
    const char *separator = "";
    for (struct text line; (line = read_line(input)).bytes; separator = "\n") {
        buffer_append_string(message, separator);
        buffer_append(message, line.bytes, line.length);
    }
}
