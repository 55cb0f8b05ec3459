#include "gateway/api/status.h"

#include <inttypes.h>

#include "gateway/api/writer.h"

static bool require_worker(struct exchange *exchange, const struct calls *calls)
{
    struct failure failure;
    if (calls_can_generate(calls, &failure))
        return true;
    call_refuse(exchange, &OPENAI_CHAT, &failure);
    return false;
}

void status_health(struct exchange *exchange, struct calls *calls,
                   const struct caller *caller UNUSED)
{
    if (require_worker(exchange, calls))
        exchange_reply(exchange, HTTP_OK, JSON_TYPE, text_of("{\"status\":\"ok\"}"));
}

static void write_model(struct buffer *out, const struct fleet *fleet)
{
    const struct served_model *model = fleet->model;
    write_object(out, NULL);
    write_text(out, "id", model->name);
    write_string(out, "object", "model");
    write_count(out, "created", (uint64_t)model->first_seen);
    write_string(out, "owned_by", "dogear");
    write_text(out, "root", model->name);
    write_count(out, "max_model_len", fleet_context_tokens(fleet));
    write_array(out, "control_vectors");
    for (uint32_t i = 0; i < model->steering_count; i++)
        write_text(out, NULL, model->steering[i].name);
    write_array_end(out);
    write_object_end(out);
}

void status_models(struct exchange *exchange, struct calls *calls,
                   const struct caller *caller UNUSED)
{
    if (!require_worker(exchange, calls))
        return;
    struct buffer out = {0};
    write_object(&out, NULL);
    write_string(&out, "object", "list");
    write_array(&out, "data");
    write_model(&out, router_fleet(calls->router));
    write_array_end(&out);
    write_object_end(&out);
    call_reply(exchange, HTTP_OK, JSON_TYPE, &out);
}

void status_model(struct exchange *exchange, struct calls *calls,
                  const struct caller *caller UNUSED)
{
    if (!require_worker(exchange, calls))
        return;
    struct buffer out = {0};
    write_model(&out, router_fleet(calls->router));
    call_reply(exchange, HTTP_OK, JSON_TYPE, &out);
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
    COUNTER(reused_tokens, "Prompt tokens taken from the cache."),
    COUNTER(read_tokens, "Prompt tokens that a client waited for."),
    COUNTER(generated_tokens, "Tokens generated."),
    COUNTER(read_ahead_tokens, "Tokens read while idle."),
    COUNTER(read_ahead_used_tokens, "Tokens read while idle that a request then reused."),
    COUNTER(read_ahead_wasted_tokens, "Tokens read while idle and evicted unused."),
    COUNTER(evictions, "Evictions from the cache."),
    COUNTER(preemptions, "Requests that left the batch for lack of memory."),
};

static void write_heading(struct buffer *out, const char *name, const char *type, const char *help)
{
    buffer_format(out, "# HELP dogear_%s %s\n# TYPE dogear_%s %s\n", name, help, name, type);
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
    const struct worker *worker;
    struct buffer out = {0};
    size_t ready_count = 0;
    TAILQ_FOREACH (worker, &fleet->workers, siblings)
        ready_count += worker->model && worker->model == fleet->model;
    write_heading(&out, "ready_workers", "gauge", "Workers that can serve.");
    buffer_format(&out, "dogear_ready_workers %zu\n", ready_count);
    write_heading(&out, "gateway_held_bytes", "gauge", "Memory that open requests take.");
    buffer_format(&out, "dogear_gateway_held_bytes %zu\n", calls->held_bytes);

    for (size_t i = 0; i < COUNT_OF(WORKER_METRICS); i++) {
        const struct metric *metric = &WORKER_METRICS[i];
        write_heading(&out, metric->name, metric->type, metric->help);
        TAILQ_FOREACH (worker, &fleet->workers, siblings) {
            if (worker->model)
                write_sample(&out, metric, worker);
        }
    }
    call_reply(exchange, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8", &out);
}
