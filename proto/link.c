/* nng's callbacks run on its own threads. They only note what happened, under the mutex, and wake
 * the receiving thread; link_next turns those notes into news in the right order. */
#include "proto/link.h"

#include <errno.h>
#include <nng/nng.h>
#include <nng/protocol/pair1/pair.h>
#include <pthread.h>
#include <sanitizer/lsan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/log.h"

enum {
    RECEIVE_QUEUE_MESSAGES = 256, /* with none, nng misses the death of a peer that we lag behind */
    CLOSE_PATIENCE_S = 1,
    REDIAL_MIN_MS = 20,
    REDIAL_MAX_MS = 100,
    OUTBOX_MAX_BYTES = 2 * MESSAGE_MAX_BYTES,
};

struct letter {
    STAILQ_ENTRY(letter) next;
    nng_msg *frame;
};

struct link {
    nng_socket socket;
    nng_aio *sender;
    int wake_fd;
    int poll_fd;             /* readable when wake_fd or the socket is */
    uint32_t announced_pipe; /* the peer that link_next last reported, or 0 */

    pthread_mutex_t mutex; /* guards the rest */
    nng_pipe pipe;         /* its id is 0 while there is no peer */
    STAILQ_HEAD(, letter) outbox;
    size_t outbox_bytes;
    bool sending;
};

static nng_msg *take_from_outbox(struct link *link)
{
    struct letter *letter = STAILQ_FIRST(&link->outbox);
    if (!letter)
        return NULL;
    nng_msg *frame = letter->frame;
    STAILQ_REMOVE_HEAD(&link->outbox, next);
    link->outbox_bytes -= nng_msg_len(frame);
    free(letter);
    return frame;
}

static void empty_outbox(struct link *link)
{
    for (nng_msg *frame; (frame = take_from_outbox(link));)
        nng_msg_free(frame);
}

/* Only whoever set `sending` calls this, and not under the mutex. */
static void send_next(struct link *link)
{
    pthread_mutex_lock(&link->mutex);
    nng_msg *frame = take_from_outbox(link);
    link->sending = frame != NULL;
    pthread_mutex_unlock(&link->mutex);
    if (frame) {
#ifdef __SANITIZE_ADDRESS__
        __lsan_ignore_object(frame); /* nng 1.5 leaks one that it is given as the peer dies */
#endif
        nng_aio_set_msg(link->sender, frame);
        nng_send_aio(link->socket, link->sender);
    }
}

static void on_sent(void *context)
{
    struct link *link = context;
    if (nng_aio_result(link->sender) != 0)
        nng_msg_free(nng_aio_get_msg(link->sender));
    send_next(link);
}

static void on_pipe(nng_pipe pipe, nng_pipe_ev event, void *context)
{
    struct link *link = context;
    pthread_mutex_lock(&link->mutex);
    /* A second peer is refused, and is then removed without ever having been added. */
    if (event == NNG_PIPE_EV_ADD_POST || pipe.id == link->pipe.id) {
        link->pipe.id = event == NNG_PIPE_EV_ADD_POST ? pipe.id : 0;
        empty_outbox(link);
        eventfd_write(link->wake_fd, 1);
    }
    pthread_mutex_unlock(&link->mutex);
}

static int open_socket(struct link *link)
{
    int status = nng_pair1_open(&link->socket);
    if (status == 0)
        status = nng_aio_alloc(&link->sender, on_sent, link);
    if (status == 0)
        status = nng_socket_set_size(link->socket, NNG_OPT_RECVMAXSZ, MESSAGE_MAX_BYTES + KIB);
    if (status == 0)
        status = nng_socket_set_int(link->socket, NNG_OPT_RECVBUF, RECEIVE_QUEUE_MESSAGES);
    if (status == 0)
        status = nng_socket_set_ms(link->socket, NNG_OPT_RECONNMINT, REDIAL_MIN_MS);
    if (status == 0)
        status = nng_socket_set_ms(link->socket, NNG_OPT_RECONNMAXT, REDIAL_MAX_MS);
    if (status == 0)
        status = nng_pipe_notify(link->socket, NNG_PIPE_EV_ADD_POST, on_pipe, link);
    if (status == 0)
        status = nng_pipe_notify(link->socket, NNG_PIPE_EV_REM_POST, on_pipe, link);
    return status;
}

static int open_descriptors(struct link *link)
{
    int socket_fd;
    int status = nng_socket_get_int(link->socket, NNG_OPT_RECVFD, &socket_fd);
    if (status != 0)
        return status;

    struct epoll_event readable = {.events = EPOLLIN};
    link->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    link->poll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (link->wake_fd < 0 || link->poll_fd < 0 ||
        epoll_ctl(link->poll_fd, EPOLL_CTL_ADD, link->wake_fd, &readable) != 0 ||
        epoll_ctl(link->poll_fd, EPOLL_CTL_ADD, socket_fd, &readable) != 0)
        return NNG_ESYSERR + errno;
    return 0;
}

static int start_listening(struct link *link, const char *url)
{
    nng_listener listener;
    int status = nng_listener_create(&listener, link->socket, url);
    if (status == 0)
        status = nng_listener_set_int(listener, NNG_OPT_IPC_PERMISSIONS, 0660);
    return status == 0 ? nng_listener_start(listener, 0) : status;
}

static int start_dialling(struct link *link, const char *url)
{
    return nng_dial(link->socket, url, NULL, NNG_FLAG_NONBLOCK);
}

static struct link *open_link(const char *path, int (*start)(struct link *, const char *),
                              struct error *error)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link) {
        error_no_memory(error);
        return NULL;
    }
    link->wake_fd = -1;
    link->poll_fd = -1;
    pthread_mutex_init(&link->mutex, NULL);
    STAILQ_INIT(&link->outbox);

    char url[NNG_MAXADDRLEN];
    bool fits = snprintf(url, sizeof url, "ipc://%s", path) < (int)sizeof url;
    int status = fits ? open_socket(link) : NNG_EADDRINVAL;
    if (status == 0)
        status = open_descriptors(link);
    if (status == 0)
        status = start(link, url);
    if (status == 0)
        return link;

    bool lasting = status == NNG_EADDRINUSE || status == NNG_EADDRINVAL || status == NNG_EPERM;
    error_format(error, lasting ? ERROR_INPUT : ERROR_SYSTEM, "cannot use the socket %s: %s", path,
                 nng_strerror(status));
    link_close(link);
    return NULL;
}

struct link *link_listen(const char *path, struct error *error)
{
    return open_link(path, start_listening, error);
}

struct link *link_dial(const char *path, struct error *error)
{
    return open_link(path, start_dialling, error);
}

static void *tear_down(void *context)
{
    struct link *link = context;
    pthread_mutex_lock(&link->mutex);
    empty_outbox(link);
    pthread_mutex_unlock(&link->mutex);
    nng_close(link->socket);
    if (link->sender) {
        nng_aio_stop(link->sender);
        nng_aio_free(link->sender);
    }
    if (link->poll_fd >= 0)
        close(link->poll_fd);
    if (link->wake_fd >= 0)
        close(link->wake_fd);
    pthread_mutex_destroy(&link->mutex);
    free(link);
    return NULL;
}

/* nng 1.5 can wait for ever on a transfer that was under way as its socket closed. So another
 * thread closes it, and is left behind if it does not return. */
void link_close(struct link *link)
{
    if (!link)
        return;
    pthread_t closer;
    if (pthread_create(&closer, NULL, tear_down, link) != 0) {
        tear_down(link);
        return;
    }
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += CLOSE_PATIENCE_S;
    if (pthread_timedjoin_np(closer, NULL, &deadline) != 0) {
        log_warning("gave up waiting for a socket to close");
        pthread_detach(closer);
    }
}

int link_descriptor(const struct link *link)
{
    return link->poll_fd;
}

static enum link_news peer_news(struct link *link)
{
    eventfd_t ignored;
    pthread_mutex_lock(&link->mutex);
    uint32_t pipe = link->pipe.id;
    if (pipe == link->announced_pipe)
        eventfd_read(link->wake_fd, &ignored);
    pthread_mutex_unlock(&link->mutex);

    if (pipe == link->announced_pipe)
        return LINK_QUIET;
    link->announced_pipe = link->announced_pipe ? 0 : pipe;
    return link->announced_pipe ? LINK_CONNECTED : LINK_LOST;
}

enum link_news link_next(struct link *link, struct message *message, struct arena *arena)
{
    for (;;) {
        enum link_news news = peer_news(link);
        nng_msg *frame;
        if (news != LINK_QUIET || nng_recvmsg(link->socket, &frame, NNG_FLAG_NONBLOCK) != 0)
            return news;

        /* The receive queue outlives a peer. */
        struct error error;
        struct text bytes = {nng_msg_body(frame), nng_msg_len(frame)};
        bool current = nng_msg_get_pipe(frame).id == link->announced_pipe;
        bool decoded = current && message_decode(message, bytes, arena, &error);
        nng_msg_free(frame);
        if (decoded)
            return LINK_MESSAGE;
        if (current)
            log_warning("skipped a message: %s", error.message);
    }
}

static struct letter *write_letter(const struct message *message, struct error *error)
{
    struct buffer bytes = {0};
    struct letter *letter = NULL;
    if (message_encode(message, &bytes, error)) {
        letter = malloc(sizeof *letter);
        if (letter && nng_msg_alloc(&letter->frame, bytes.length) == 0) {
            memcpy(nng_msg_body(letter->frame), bytes.bytes, bytes.length);
        } else {
            error_no_memory(error);
            free(letter);
            letter = NULL;
        }
    }
    buffer_free(&bytes);
    return letter;
}

bool link_send(struct link *link, const struct message *message, struct error *error)
{
    struct letter *letter = write_letter(message, error);
    if (!letter)
        return false;

    pthread_mutex_lock(&link->mutex);
    STAILQ_INSERT_TAIL(&link->outbox, letter, next);
    link->outbox_bytes += nng_msg_len(letter->frame);
    nng_pipe pipe = link->pipe;
    bool stalled = link->outbox_bytes > OUTBOX_MAX_BYTES;
    if (pipe.id == 0 || stalled)
        empty_outbox(link);
    bool idle = !link->sending;
    link->sending = true;
    pthread_mutex_unlock(&link->mutex);

    if (stalled)
        nng_pipe_close(pipe);
    if (idle)
        send_next(link);
    return true;
}
