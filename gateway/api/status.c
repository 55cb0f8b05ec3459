#include "gateway/api/status.h"

#include <event2/http.h>
#include <inttypes.h>
#include <stdlib.h>

#include "gateway/api/inquiry.h"
#include "gateway/api/writer.h"
#include "gateway/route/catalog.h"

void status_health(struct exchange *exchange, struct calls *calls,
                   const struct caller *caller UNUSED)
{
    struct failure failure;
    if (calls_can_generate(calls, &failure))
        exchange_reply(exchange, HTTP_OK, JSON_TYPE, text_of("{\"status\":\"ok\"}"));
    else
        call_refuse(exchange, &OPENAI_CHAT, &failure);
}

static void write_model(struct buffer *out, const struct fleet *fleet,
                        const struct served_model *model)
{
    write_object(out, NULL);
    write_text(out, "id", model->name);
    write_string(out, "object", "model");
    write_count(out, "created", (uint64_t)model->first_seen);
    write_string(out, "owned_by", "dogear");
    write_text(out, "root", model->name);
    write_count(out, "max_model_len", catalog_context_tokens(fleet, model));
    write_array(out, "control_vectors");
    for (uint32_t i = 0; i < model->steering_count; i++)
        write_text(out, NULL, model->steering[i].name);
    write_array_end(out);
    write_object_end(out);
}

static void answer_models(struct exchange *exchange, struct calls *calls,
                          const struct admission *admission UNUSED)
{
    const struct fleet *fleet = router_fleet(calls->router);
    struct buffer out = {0};
    size_t count = 0;
    write_object(&out, NULL);
    write_string(&out, "object", "list");
    write_array(&out, "data");
    for (struct text name = {0}; catalog_next(fleet, &name);) {
        const struct served_model *model = catalog_model(fleet, name);
        if (model) {
            write_model(&out, fleet, model);
            count++;
        }
    }
    write_array_end(&out);
    write_object_end(&out);

    struct failure failure;
    if (count > 0 || calls_can_generate(calls, &failure))
        call_reply(exchange, HTTP_OK, JSON_TYPE, &out);
    else
        call_refuse(exchange, &OPENAI_CHAT, &failure);
    buffer_free(&out);
}

void status_models(struct exchange *exchange, struct calls *calls,
                   const struct caller *caller UNUSED)
{
    inquiry_begin(exchange, calls, NEED_FLEET, (struct text){0}, answer_models);
}

static void answer_model(struct exchange *exchange, struct calls *calls,
                         const struct admission *admission)
{
    struct buffer out = {0};
    write_model(&out, router_fleet(calls->router), admission->model);
    call_reply(exchange, HTTP_OK, JSON_TYPE, &out);
}

void status_model(struct exchange *exchange, struct calls *calls,
                  const struct caller *caller UNUSED)
{
    size_t length;
    char *name = evhttp_uridecode(exchange_path(exchange) + strlen("/v1/models/"), false, &length);
    if (name) {
        inquiry_begin(exchange, calls, NEED_MODEL, (struct text){name, length}, answer_model);
    } else {
        struct failure failure;
        failure_no_memory(&failure);
        call_refuse(exchange, &OPENAI_CHAT, &failure);
    }
    free(name);
}

struct metric {
    const char *name;
    const char *type;
    size_t offset; /* in struct statistics */
    const char *help;
};

/* clang-format off */
#define GAUGE(member, help) {#member, "gauge", offsetof(struct statistics, member), help}
#define COUNTER(member, help) {#member "_total", "counter", offsetof(struct statistics, member), help}
/* clang-format on */

static const struct metric WORKER_METRICS[] = {
    GAUGE(running_requests, "Requests in the batch."),
    GAUGE(waiting_requests, "Requests that wait for a place in the batch."),
    GAUGE(background_requests, "Prompts that wait to be read while idle."),
    GAUGE(checkpoints, "Checkpoints in the cache."),
    GAUGE(cache_used_bytes, "Memory that pages and checkpoints take."),
    GAUGE(cache_budget_bytes, "Memory that pages and checkpoints may take."),
    GAUGE(unread_tokens, "Prompt tokens that open requests have yet to read."),
    GAUGE(parking_checkpoints, "Checkpoints on their way off the device."),
    GAUGE(pool_used_bytes, "Memory in use in the pool, by all workers that share it."),
    GAUGE(pool_budget_bytes, "The pool's size."),
    GAUGE(disk_used_bytes, "Space in use on disk, by all workers that share it."),
    GAUGE(disk_budget_bytes, "Space that may be used on disk."),
    COUNTER(reused_tokens, "Prompt tokens taken from the cache."),
    COUNTER(read_tokens, "Prompt tokens that a client waited for."),
    COUNTER(generated_tokens, "Tokens generated."),
    COUNTER(drafted_tokens, "Tokens guessed ahead and put to the model."),
    COUNTER(accepted_draft_tokens, "Drafted tokens that proved right."),
    COUNTER(read_ahead_tokens, "Tokens read while idle."),
    COUNTER(read_ahead_used_tokens, "Tokens read while idle that a request then reused."),
    COUNTER(read_ahead_wasted_tokens, "Tokens read while idle and evicted unused."),
    COUNTER(evictions, "Evictions from the cache."),
    COUNTER(preemptions, "Requests that left the batch for lack of memory."),
    COUNTER(encoded_images, "Images that went through the vision tower."),
    COUNTER(pool_reused_tokens, "Reused tokens that came from the pool."),
    COUNTER(disk_reused_tokens, "Reused tokens that came from disk."),
    COUNTER(pool_restores, "Checkpoints restored from the pool."),
    COUNTER(disk_restores, "Checkpoints restored from disk."),
    COUNTER(pool_written_bytes, "Bytes written to the pool."),
    COUNTER(disk_written_bytes, "Bytes written to disk."),
    COUNTER(damaged_entries, "Entries of the pool or the disk that failed their check."),
};

static void write_heading(struct buffer *out, const char *name, const char *type, const char *help)
{
    buffer_format(out, "# HELP dogear_%s %s\n# TYPE dogear_%s %s\n", name, help, name, type);
}

static void write_single(struct buffer *out, const char *name, const char *type, const char *help,
                         uint64_t value)
{
    write_heading(out, name, type, help);
    buffer_format(out, "dogear_%s %" PRIu64 "\n", name, value);
}

static void write_sample(struct buffer *out, const struct metric *metric,
                         const struct worker *worker)
{
    uint64_t value;
    memcpy(&value, (const char *)&worker->statistics + metric->offset, sizeof value);
    buffer_format(out, "dogear_%s{worker=\"", metric->name);
    for (const char *byte = worker->name; *byte; byte++) {
        if (strchr("\\\"\n", *byte))
            buffer_append_string(out, "\\");
        buffer_append(out, *byte == '\n' ? "n" : byte, 1);
    }
    buffer_format(out, "\"} %" PRIu64 "\n", value);
}

void status_metrics(struct exchange *exchange, struct calls *calls,
                    const struct caller *caller UNUSED)
{
    const struct fleet *fleet = router_fleet(calls->router);
    struct router_statistics routing = router_statistics(calls->router);
    struct buffer out = {0};
    write_single(&out, "ready_workers", "gauge", "Workers that can serve.",
                 fleet_ready_count(fleet));
    write_single(&out, "gateway_held_bytes", "gauge", "Memory that open requests take.",
                 calls->held_bytes);
    write_single(&out, "gateway_waiting_requests", "gauge", "Requests that wait for a worker.",
                 routing.waiting_requests);
    write_single(&out, "lost_workers_total", "counter", "Ready workers that died, hung or stopped.",
                 routing.lost_workers);
    write_single(&out, "failovers_total", "counter", "Requests that lost their worker.",
                 routing.failovers);

    for (size_t i = 0; i < COUNT_OF(WORKER_METRICS); i++) {
        const struct metric *metric = &WORKER_METRICS[i];
        write_heading(&out, metric->name, metric->type, metric->help);
        FOR_WORKERS (worker, fleet) {
            if (worker->state == WORKER_READY)
                write_sample(&out, metric, worker);
        }
    }
    call_reply(exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &out);
}
