#include "gateway/route/fleet.h"

#include <dirent.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "common/log.h"
#include "gateway/timeval.h"

/* Looking again is simpler than inotify, and also finds a directory that is made or replaced. */
enum { PATROL_MS = 100 };

bool worker_send(struct worker *worker, struct message message, struct error *error)
{
    message.epoch = worker->epoch;
    return link_send(worker->link, &message, error);
}

/* A hello can be lost while the worker has yet to notice that its last gateway is gone. */
static void say_hello(struct worker *worker)
{
    struct error error;
    if (!worker_send(worker, (struct message){.kind = MESSAGE_HELLO}, &error))
        log_warning("cannot greet worker %s: %s", worker->name, error.message);
}

uint32_t fleet_context_tokens(const struct fleet *fleet)
{
    uint32_t tokens = 0;
    const struct worker *worker;
    TAILQ_FOREACH (worker, &fleet->workers, siblings) {
        if (worker->model && worker->model == fleet->model)
            tokens = MAX(tokens, worker->max_context_tokens);
    }
    return tokens;
}

static void choose_model(struct fleet *fleet)
{
    if (fleet_context_tokens(fleet) > 0)
        return;
    struct worker *worker;
    TAILQ_FOREACH (worker, &fleet->workers, siblings) {
        if (worker->model) {
            served_model_release(fleet->model);
            fleet->model = served_model_hold(worker->model);
            log_info("serving %.*s", (int)fleet->model->name.length, fleet->model->name.bytes);
            return;
        }
    }
}

static struct served_model *learn_model(struct fleet *fleet, const struct welcome *welcome,
                                        struct arena *arena, struct error *error)
{
    uint64_t digest;
    if (welcome->max_context_tokens == 0 || welcome->model_name.length == 0) {
        error_input(error, "its welcome lacks the model's name or context size");
        return NULL;
    }
    if (!served_model_digest(welcome, &digest, error))
        return NULL;

    if (fleet->model && fleet->model->digest == digest)
        return served_model_hold(fleet->model);
    struct worker *worker;
    TAILQ_FOREACH (worker, &fleet->workers, siblings) {
        if (worker->model && worker->model->digest == digest)
            return served_model_hold(worker->model);
    }
    return served_model_create(welcome, digest, arena, fleet->chat_template, error);
}

static void on_welcome(struct worker *worker, const struct welcome *welcome, struct arena *arena)
{
    struct fleet *fleet = worker->fleet;
    struct error error;
    worker->max_context_tokens = welcome->max_context_tokens;
    worker->parallel = welcome->parallel;
    worker->model = learn_model(fleet, welcome, arena, &error);
    if (!worker->model) {
        log_error("cannot use worker %s: %s", worker->name, error.message);
        return;
    }

    choose_model(fleet);
    if (worker->model == fleet->model)
        log_info("worker %s is ready: context %u tokens, %u requests at once", worker->name,
                 worker->max_context_tokens, worker->parallel);
    else
        log_warning("worker %s has another model, so it stands by", worker->name);
    fleet->watcher.ready(fleet->watcher.context);
}

static void on_events(struct worker *worker, const struct events *events)
{
    const struct fleet_watcher *watcher = &worker->fleet->watcher;
    worker->statistics = events->statistics;
    for (uint32_t i = 0; i < events->count; i++)
        watcher->event(watcher->context, worker, &events->items[i]);
}

static void on_message(struct worker *worker, const struct message *message, struct arena *arena)
{
    if (message->epoch != worker->epoch)
        return;
    if (message->kind == MESSAGE_WELCOME && !worker->model)
        on_welcome(worker, &message->welcome, arena);
    else if (message->kind == MESSAGE_EVENTS && worker->model)
        on_events(worker, &message->events);
}

static void on_connected(struct worker *worker)
{
    randombytes_buf(&worker->epoch, sizeof worker->epoch);
    worker->epoch |= 1;
    say_hello(worker);
}

static void on_lost(struct worker *worker)
{
    worker->epoch = 0;
    if (!worker->model)
        return;
    log_warning("lost worker %s", worker->name);
    served_model_release(worker->model);
    worker->model = NULL;
    worker->statistics = (struct statistics){0};
    memset(&worker->trail, 0, sizeof worker->trail);
    choose_model(worker->fleet);
    worker->fleet->watcher.lost(worker->fleet->watcher.context, worker);
}

static void on_readable(evutil_socket_t fd UNUSED, short what UNUSED, void *context)
{
    struct worker *worker = context;
    enum link_news news;
    do {
        struct arena arena = {0};
        struct message message;
        news = link_next(worker->link, &message, &arena);
        if (news == LINK_CONNECTED)
            on_connected(worker);
        else if (news == LINK_LOST)
            on_lost(worker);
        else if (news == LINK_MESSAGE)
            on_message(worker, &message, &arena);
        arena_free(&arena);
    } while (news != LINK_QUIET);
}

static bool dial(struct worker *worker, const char *path, struct error *error)
{
    worker->link = link_dial(path, error);
    if (!worker->link)
        return false;
    worker->readable = event_new(worker->fleet->base, link_descriptor(worker->link),
                                 EV_READ | EV_PERSIST, on_readable, worker);
    if (!worker->readable || event_add(worker->readable, NULL) != 0)
        return error_no_memory(error);
    return true;
}

static void remove_worker(struct fleet *fleet, struct worker *worker)
{
    TAILQ_REMOVE(&fleet->workers, worker, siblings);
    if (worker->readable)
        event_free(worker->readable);
    link_close(worker->link);
    served_model_release(worker->model);
    free(worker);
}

static void add_worker(struct fleet *fleet, struct text name, const char *path)
{
    struct worker *worker = calloc(1, sizeof *worker);
    if (!worker)
        return;
    memcpy(worker->name, name.bytes, name.length);
    worker->fleet = fleet;
    worker->listed = true;
    TAILQ_INSERT_TAIL(&fleet->workers, worker, siblings);

    struct error error;
    if (dial(worker, path, &error))
        return;
    log_error("%s", error.message);
    /* One that would fail again stays listed, so that it is reported once. */
    if (error.kind == ERROR_SYSTEM)
        remove_worker(fleet, worker);
}

static void note_file(struct fleet *fleet, const char *file_name)
{
    const char *suffix = strrchr(file_name, '.');
    if (!suffix || strcmp(suffix, LINK_SUFFIX) != 0)
        return;
    struct text name = {file_name, (size_t)(suffix - file_name)};
    struct worker *worker;
    TAILQ_FOREACH (worker, &fleet->workers, siblings) {
        if (text_is(name, worker->name)) {
            worker->listed = true;
            return;
        }
    }

    char path[PATH_MAX];
    struct stat status;
    snprintf(path, sizeof path, "%s/%s", fleet->runtime_dir, file_name);
    if (stat(path, &status) == 0 && S_ISSOCK(status.st_mode))
        add_worker(fleet, name, path);
}

static void patrol(struct fleet *fleet)
{
    DIR *directory = opendir(fleet->runtime_dir);
    if (directory) {
        for (const struct dirent *entry; (entry = readdir(directory));)
            note_file(fleet, entry->d_name);
        closedir(directory);
    }

    struct worker *next;
    for (struct worker *worker = TAILQ_FIRST(&fleet->workers); worker; worker = next) {
        next = TAILQ_NEXT(worker, siblings);
        if (worker->epoch && !worker->model)
            say_hello(worker);
        if (worker->listed || worker->epoch)
            worker->listed = false;
        else
            remove_worker(fleet, worker);
    }
}

static void on_patrol(evutil_socket_t fd UNUSED, short what UNUSED, void *fleet)
{
    patrol(fleet);
}

bool fleet_open(struct fleet *fleet, struct error *error)
{
    TAILQ_INIT(&fleet->workers);
    fleet->patrol = event_new(fleet->base, -1, EV_PERSIST, on_patrol, fleet);
    struct timeval interval = timeval_of_ms(PATROL_MS);
    if (!fleet->patrol || event_add(fleet->patrol, &interval) != 0)
        return error_no_memory(error);
    patrol(fleet);
    return true;
}

void fleet_close(struct fleet *fleet)
{
    struct worker *next;
    for (struct worker *worker = TAILQ_FIRST(&fleet->workers); worker; worker = next) {
        next = TAILQ_NEXT(worker, siblings);
        remove_worker(fleet, worker);
    }
    if (fleet->patrol)
        event_free(fleet->patrol);
    served_model_release(fleet->model);
}
