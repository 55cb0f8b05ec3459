/* One thread takes messages between the engine's steps, and between the layers of background work.
 * The link queues in both directions, so neither side waits for the other. */
#include "worker/server.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/log.h"
#include "common/paths.h"
#include "proto/link.h"
#include "worker/worker.h"

struct server {
    struct worker worker;
    struct link *link;
    bool greeted;
    uint64_t epoch;
    struct statistics reported;
};

static int stop_fd = -1;

static void on_stop_signal(UNUSED int number)
{
    int saved = errno;
    eventfd_write(stop_fd, 1);
    errno = saved;
}

static void send_message(struct server *server, struct message *message)
{
    struct error error;
    message->epoch = server->epoch;
    if (server->greeted && !link_send(server->link, message, &error))
        log_error("cannot send to the gateway: %s", error.message);
}

static void send_events(struct server *server, struct events events)
{
    server->reported = events.statistics;
    send_message(server, &(struct message){.kind = MESSAGE_EVENTS, .events = events});
}

static void forget_gateway(struct server *server)
{
    server->greeted = false;
    engine_cancel_all(server->worker.engine);
}

static void greet(struct server *server, uint64_t epoch)
{
    const struct worker *worker = &server->worker;
    const struct budget *budget = engine_budget(worker->engine);
    forget_gateway(server);
    server->greeted = true;
    server->epoch = epoch;
    struct welcome welcome = {
        .worker_name = text_of(worker->settings->name),
        .worker_version = text_of(DOGEAR_VERSION),
        .device = text_of(worker->settings->device),
        .model_name = text_of(worker->settings->model_name),
        .max_context_tokens = budget->context_tokens,
        .parallel = budget->parallel,
        .card = worker->card,
        .steering_count = worker->vectors.count,
        .steering = worker->vectors.defaults,
    };
    send_message(server, &(struct message){.kind = MESSAGE_WELCOME, .welcome = welcome});
    send_events(server, (struct events){.statistics = engine_statistics(worker->engine)});
}

static void take_request(struct server *server, const struct request *request)
{
    struct engine *engine = server->worker.engine;
    struct error error;
    if (engine_submit(engine, request, &error) || request->purpose != PURPOSE_REPLY)
        return;
    struct request_event refusal = {
        .id = request->id,
        .kind = EVENT_FAILED,
        .failure = text_of(error.message),
        .request_at_fault = error.kind == ERROR_INPUT,
    };
    send_events(
        server,
        (struct events){.count = 1, .items = &refusal, .statistics = engine_statistics(engine)});
}

static void take_message(struct server *server, const struct message *message)
{
    bool current = server->greeted && message->epoch == server->epoch;
    if (message->kind == MESSAGE_HELLO && !current)
        greet(server, message->epoch);
    else if (message->kind == MESSAGE_REQUEST && current)
        take_request(server, &message->request);
    else if (message->kind == MESSAGE_CANCEL && current)
        engine_cancel(server->worker.engine, message->cancel_id);
}

static void take_news(void *context)
{
    struct server *server = context;
    enum link_news news;
    do {
        struct arena arena = {0};
        struct message message;
        news = link_next(server->link, &message, &arena);
        if (news == LINK_MESSAGE)
            take_message(server, &message);
        else if (news == LINK_LOST)
            forget_gateway(server);
        arena_free(&arena);
    } while (news != LINK_QUIET);
}

static void serve(struct server *server)
{
    struct engine *engine = server->worker.engine;
    for (;;) {
        struct pollfd watched[] = {{stop_fd, POLLIN, 0},
                                   {link_descriptor(server->link), POLLIN, 0}};
        bool busy = engine_has_work(engine) || cache_warm(engine_cache(engine));
        poll(watched, COUNT_OF(watched), busy ? 0 : -1);
        if (watched[0].revents)
            return;
        take_news(server);

        struct events events = engine_step(engine);
        if (events.count > 0 ||
            memcmp(&events.statistics, &server->reported, sizeof server->reported) != 0)
            send_events(server, events);
    }
}

static bool listen_and_serve(struct server *server, struct error *error)
{
    const struct settings *settings = server->worker.settings;
    const char *path = arena_format(&server->worker.arena, "%s/%s" LINK_SUFFIX,
                                    settings->runtime_dir, settings->name);
    if (!path)
        return error_no_memory(error);

    /* Until now there was nothing to lose, and a signal simply ended the process. */
    struct sigaction action = {.sa_handler = on_stop_signal, .sa_flags = SA_RESTART};
    stop_fd = eventfd(0, EFD_CLOEXEC);
    if (stop_fd < 0 || sigaction(SIGTERM, &action, NULL) != 0 ||
        sigaction(SIGINT, &action, NULL) != 0)
        return error_system(error, "cannot watch for signals: %s", strerror(errno));

    server->link = link_listen(path, error);
    if (!server->link)
        return false;
    log_info("listening on %s", path);
    serve(server);
    link_close(server->link);
    return true;
}

bool server_run(const struct settings *settings, const char *model_path, struct error *error)
{
    struct server server = {0};
    bool served = paths_make_private_directory(settings->runtime_dir, error) &&
                  worker_open(&server.worker, settings, model_path, take_news, &server, error) &&
                  listen_and_serve(&server, error);
    worker_close(&server.worker);
    return served;
}
