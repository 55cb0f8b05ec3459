/* Runs jobs on workers. Event loop only.
 *
 * A job remembers its reply, so going on after a pause or a lost worker is just sending it again.
 * Callbacks never come from inside these functions, and may pause or cancel any job. */
#pragma once

#include "gateway/route/fleet.h"

struct router;

enum job_state { JOB_IDLE, JOB_WAITING, JOB_RUNNING, JOB_PAUSED };

/* Set the first five fields, and zero the rest. All that they point to is borrowed. */
struct job {
    struct request request; /* its id and reply are the router's */
    const struct served_model *model;
    /* As a worker yields them, but STARTED comes again each time that the job is sent. */
    void (*on_event)(void *context, const struct request_event *event);
    /* Instead of a last event: no worker took the job, or saw it through. */
    void (*on_stranded)(void *context, const char *cause);
    void *context;

    uint64_t epoch; /* of the connection that it last ran on */

    enum job_state state;
    TAILQ_ENTRY(job) siblings;
    struct worker *worker;
    uint32_t *reply;
    size_t reply_capacity;
    double deadline_ms;
    uint32_t losses; /* of workers, since the latest token */
};

struct router_options {
    const char *runtime_dir;
    struct text chat_template; /* overrides the model's unless absent */
    uint32_t worker_wait_ms;   /* how long a job waits for a worker to be ready */
};

struct router *router_create(struct event_base *base, const struct router_options *options,
                             struct error *error);
/* Every job must have ended. */
void router_destroy(struct router *router);
const struct fleet *router_fleet(const struct router *router);

void router_submit(struct router *router, struct job *job);
/* These three do nothing to a job that has ended, or that already is as asked. */
void router_pause(struct router *router, struct job *job);
void router_resume(struct router *router, struct job *job);
void router_cancel(struct router *router, struct job *job);

/* Only the worker that ran a job can build on it, so this is dropped if that connection is gone. */
void router_send_background(struct router *router, uint64_t epoch, const struct request *request);
