/* The workers whose sockets are in the runtime directory, and the model that they serve. Event loop
 * only.
 *
 * One model is served at a time. A worker with another stands by until none with the current one
 * is left, so that workers can be replaced one by one. */
#pragma once

#include <event2/event.h>
#include <limits.h>
#include <sys/queue.h>

#include "gateway/route/placement.h"
#include "gateway/route/served_model.h"
#include "proto/link.h"

struct worker {
    TAILQ_ENTRY(worker) siblings;
    char name[NAME_MAX + 1];
    uint64_t epoch;             /* names this connection; 0 while there is none */
    struct served_model *model; /* NULL until welcomed */
    uint32_t max_context_tokens;
    uint32_t parallel;
    struct statistics statistics;

    size_t open_requests; /* the router's */
    struct trail trail;   /* the router's; emptied when the worker is lost */

    struct fleet *fleet;
    struct link *link; /* NULL if the socket cannot be used */
    struct event *readable;
    bool listed; /* in the directory, at the latest look */
};

struct fleet_watcher {
    void (*ready)(void *context);
    void (*lost)(void *context, struct worker *worker); /* only of one that was ready */
    void (*event)(void *context, struct worker *worker, const struct request_event *event);
    void *context;
};

/* Set the first four fields, which are borrowed, and zero the rest. */
struct fleet {
    struct event_base *base;
    const char *runtime_dir;   /* need not exist yet */
    struct text chat_template; /* overrides the model's unless absent */
    struct fleet_watcher watcher;

    TAILQ_HEAD(, worker) workers;
    struct served_model *model; /* NULL until the first welcome; then outlives its workers */
    struct event *patrol;
};

/* Close the fleet whether or not this succeeds. */
bool fleet_open(struct fleet *fleet, struct error *error);
void fleet_close(struct fleet *fleet);

/* The longest context that the current model can be served with now; 0 if no worker is ready. */
uint32_t fleet_context_tokens(const struct fleet *fleet);

/* Stamps the message with the worker's epoch. */
bool worker_send(struct worker *worker, struct message message, struct error *error);
