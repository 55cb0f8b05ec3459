#include "gateway/route/router.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/log.h"
#include "gateway/timeval.h"

/* A request that brings down every worker that it reaches must not be tried for ever. */
enum { MAX_LOSSES = 3 };

TAILQ_HEAD(jobs, job);

struct router {
    struct fleet fleet;
    uint32_t worker_wait_ms;
    uint64_t last_id;
    struct jobs waiting;
    struct jobs running;
    struct event *dispatch;
};

static void dispatch_soon(struct router *router)
{
    event_active(router->dispatch, 0, 0);
}

/* Takes the job off its list and its worker. */
static void set_aside(struct router *router, struct job *job, enum job_state state)
{
    if (job->state == JOB_WAITING)
        TAILQ_REMOVE(&router->waiting, job, siblings);
    if (job->state == JOB_RUNNING) {
        TAILQ_REMOVE(&router->running, job, siblings);
        job->worker->open_requests--;
        job->worker = NULL;
    }
    job->state = state;
}

static void end_job(struct router *router, struct job *job)
{
    set_aside(router, job, JOB_IDLE);
    free(job->reply);
    job->reply = NULL;
    job->request.reply = NULL;
}

static void strand(struct router *router, struct job *job, const char *cause)
{
    router_cancel(router, job);
    job->on_stranded(job->context, cause);
}

static void withdraw_from_worker(struct job *job)
{
    struct error error;
    struct message cancel = {.kind = MESSAGE_CANCEL, .cancel_id = job->request.id};
    if (job->state == JOB_RUNNING && !worker_send(job->worker, cancel, &error))
        log_warning("cannot cancel a request on worker %s: %s", job->worker->name, error.message);
}

void router_submit(struct router *router, struct job *job)
{
    set_aside(router, job, JOB_WAITING);
    job->deadline_ms = clock_now_ms() + router->worker_wait_ms;
    TAILQ_INSERT_TAIL(&router->waiting, job, siblings);
    dispatch_soon(router);
}

void router_pause(struct router *router, struct job *job)
{
    if (job->state == JOB_IDLE)
        return;
    withdraw_from_worker(job);
    set_aside(router, job, JOB_PAUSED);
}

void router_resume(struct router *router, struct job *job)
{
    if (job->state == JOB_PAUSED)
        router_submit(router, job);
}

void router_cancel(struct router *router, struct job *job)
{
    withdraw_from_worker(job);
    end_job(router, job);
}

static bool send_request(struct router *router, struct worker *worker, struct request *request,
                         struct error *error)
{
    request->id = ++router->last_id;
    trail_add(&worker->trail, request);
    return worker_send(worker, (struct message){.kind = MESSAGE_REQUEST, .request = *request},
                       error);
}

void router_send_background(struct router *router, uint64_t epoch, const struct request *request)
{
    struct worker *worker;
    TAILQ_FOREACH (worker, &router->fleet.workers, siblings) {
        if (!worker->model || worker->epoch != epoch ||
            request->prompt_count >= worker->max_context_tokens)
            continue;
        struct error error;
        struct request numbered = *request;
        if (!send_request(router, worker, &numbered, &error))
            log_warning("cannot read ahead on worker %s: %s", worker->name, error.message);
    }
}

static struct worker *pick_worker(struct router *router, const struct job *job)
{
    const struct request *request = &job->request;
    struct worker *best = NULL;
    uint64_t best_cost = UINT64_MAX;
    struct worker *worker;
    TAILQ_FOREACH (worker, &router->fleet.workers, siblings) {
        if (!worker->model || worker->model->digest != job->model->digest ||
            request->prompt_count + request->reply_count >= worker->max_context_tokens)
            continue;
        uint32_t unread_tokens = request->prompt_count - trail_match(&worker->trail, request);
        uint64_t cost = placement_cost(unread_tokens, worker->open_requests, worker->parallel);
        if (cost < best_cost) {
            best = worker;
            best_cost = cost;
        }
    }
    return best;
}

/* A job can leave its worker between its last token and the event that says so. 0 if it did not. */
static uint32_t missed_finish(const struct job *job)
{
    const struct request *request = &job->request;
    if (request->reply_count == 0)
        return 0;
    if (!request->ignore_eos &&
        model_card_stops_at(&job->model->card, job->reply[request->reply_count - 1]))
        return FINISH_STOP;
    return request->reply_count >= request->max_tokens ? FINISH_LENGTH : 0;
}

static void start_job(struct router *router, struct job *job, struct worker *worker)
{
    struct error error;
    if (!send_request(router, worker, &job->request, &error)) {
        strand(router, job, error.message);
        return;
    }
    set_aside(router, job, JOB_RUNNING);
    TAILQ_INSERT_TAIL(&router->running, job, siblings);
    job->worker = worker;
    job->epoch = worker->epoch;
    worker->open_requests++;
}

/* False if the job has to go on waiting. */
static bool dispatch_job(struct router *router, struct job *job)
{
    const struct request_event finished = {.kind = EVENT_FINISHED, .reason = missed_finish(job)};
    struct worker *worker = pick_worker(router, job);
    if (finished.reason) {
        end_job(router, job);
        job->on_event(job->context, &finished);
    } else if (job->losses >= MAX_LOSSES) {
        strand(router, job, "each worker that took this request was lost");
    } else if (worker) {
        start_job(router, job, worker);
    } else if (clock_now_ms() >= job->deadline_ms) {
        strand(router, job, "the worker was lost, and no other became ready in time");
    } else {
        return false;
    }
    return true;
}

static void on_dispatch(evutil_socket_t fd UNUSED, short what UNUSED, void *context)
{
    struct router *router = context;
    /* A callback may have removed any job, so each success starts the walk again. */
    struct job *job = TAILQ_FIRST(&router->waiting);
    while (job)
        job = dispatch_job(router, job) ? TAILQ_FIRST(&router->waiting) : TAILQ_NEXT(job, siblings);

    const struct job *oldest = TAILQ_FIRST(&router->waiting);
    if (oldest) {
        double left_ms = oldest->deadline_ms - clock_now_ms();
        struct timeval delay = timeval_of_ms((uint32_t)MAX(left_ms, 0) + 1);
        event_add(router->dispatch, &delay);
    }
}

static void on_worker_ready(void *router)
{
    dispatch_soon(router);
}

static void on_worker_lost(void *context, struct worker *worker)
{
    struct router *router = context;
    struct job *next;
    for (struct job *job = TAILQ_FIRST(&router->running); job; job = next) {
        next = TAILQ_NEXT(job, siblings);
        if (job->worker == worker) {
            job->losses++;
            router_submit(router, job);
        }
    }
}

static bool remember_token(struct job *job, uint32_t token)
{
    if (!ARRAY_RESERVE(job->reply, job->reply_capacity, (size_t)job->request.reply_count + 1))
        return false;
    job->reply[job->request.reply_count++] = token;
    job->request.reply = job->reply;
    job->losses = 0;
    return true;
}

static void on_worker_event(void *context, struct worker *worker, const struct request_event *event)
{
    struct router *router = context;
    struct job *job = TAILQ_FIRST(&router->running);
    while (job && (job->request.id != event->id || job->worker != worker))
        job = TAILQ_NEXT(job, siblings);
    if (!job)
        return; /* it was cancelled while this was on its way */

    if (event->kind == EVENT_TOKEN && !remember_token(job, event->token)) {
        strand(router, job, "out of memory");
        return;
    }
    if (event->kind == EVENT_FINISHED || event->kind == EVENT_FAILED)
        end_job(router, job);
    job->on_event(job->context, event);
}

struct router *router_create(struct event_base *base, const struct router_options *options,
                             struct error *error)
{
    struct router *router = calloc(1, sizeof *router);
    if (!router) {
        error_no_memory(error);
        return NULL;
    }
    TAILQ_INIT(&router->waiting);
    TAILQ_INIT(&router->running);
    router->worker_wait_ms = options->worker_wait_ms;
    router->fleet = (struct fleet){
        .base = base,
        .runtime_dir = options->runtime_dir,
        .chat_template = options->chat_template,
        .watcher = {on_worker_ready, on_worker_lost, on_worker_event, router},
    };
    router->dispatch = evtimer_new(base, on_dispatch, router);
    if (router->dispatch ? fleet_open(&router->fleet, error) : error_no_memory(error))
        return router;
    router_destroy(router);
    return NULL;
}

void router_destroy(struct router *router)
{
    if (!router)
        return;
    CHECK(TAILQ_EMPTY(&router->waiting) && TAILQ_EMPTY(&router->running));
    fleet_close(&router->fleet);
    if (router->dispatch)
        event_free(router->dispatch);
    free(router);
}

const struct fleet *router_fleet(const struct router *router)
{
    return &router->fleet;
}
