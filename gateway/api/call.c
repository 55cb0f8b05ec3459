/* While a call's task is out, the loop touches only its exchange and `abandoned`. Every call ends
 * through wind_up, whose task frees it, so no callback finds its call freed beneath it. */
#include "gateway/api/call.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/log.h"
#include "gateway/api/generation.h"

enum { HEAVY_BODY_BYTES = 128 * KIB, HEAVY_ANSWER_TOKENS = 1024 };

enum call_stage {
    STAGE_READING,
    STAGE_IN_LOBBY,
    STAGE_PREPARING,
    STAGE_GENERATING,
    STAGE_WRITING,
    STAGE_WINDING_UP
};

struct call {
    struct calls *calls;
    LIST_ENTRY(call) siblings;
    enum call_stage stage;
    struct task task;
    struct exchange *exchange; /* NULL once the client is answered or gone */
    atomic_bool abandoned;     /* by its client, so a task that has yet to start need not */
    size_t held_bytes;
    double began_ms;

    struct caller caller;
    const struct dialect *dialect;
    call_function *function;
    struct guest guest;
    struct served_model *model; /* NULL until the lobby has answered */
    uint32_t context_tokens;
    struct evbuffer *source;
    struct param body;
    bool heavy;

    struct arena arena;
    struct reading reading;
    bool succeeded;         /* the latest task */
    struct failure failure; /* if not */
    struct completion completion;
    struct generation generation;
    struct buffer out;

    struct request follow_ups[2];
    size_t follow_up_count;
};

void call_reply(struct exchange *exchange, int status, const char *content_type,
                struct buffer *body)
{
    if (body->failed)
        status = HTTP_SERVUNAVAIL;
    if (status == HTTP_SERVUNAVAIL || status == STATUS_TOO_MANY || status == STATUS_OVERLOADED)
        exchange_add_header(exchange, "Retry-After", "1");
    exchange_reply(exchange, status, body->failed ? NULL : content_type, buffer_text(body));
    buffer_free(body);
}

void call_refuse(struct exchange *exchange, const struct dialect *dialect,
                 const struct failure *failure)
{
    struct buffer body = {0};
    int status = dialect->write_failure(&body, failure);
    if (failure->kind == FAILURE_BAD_KEY)
        exchange_add_header(exchange, "WWW-Authenticate", "Bearer");
    /* The message may quote the client's text, so it stays out of the log. */
    log_debug("refused a request with status %d", status);
    call_reply(exchange, status, JSON_TYPE, &body);
}

static void run_task(struct call *call, enum call_stage stage, void (*work)(void *),
                     void (*done)(void *))
{
    call->stage = stage;
    call->task = (struct task){.work = work, .done = done, .context = call, .heavy = call->heavy};
    helpers_submit(call->calls->helpers, &call->task);
}

static void hold_bytes(struct call *call, size_t bytes)
{
    call->calls->held_bytes = call->calls->held_bytes - call->held_bytes + bytes;
    call->held_bytes = bytes;
}

/* A large document takes about as long to free as to parse. */
static void free_on_helper(void *context)
{
    struct call *call = context;
    json_decref(call->reading.documents);
    generation_free(&call->generation);
    buffer_free(&call->out);
    arena_free(&call->arena);
}

static void on_freed(void *context)
{
    struct call *call = context;
    hold_bytes(call, 0);
    LIST_REMOVE(call, siblings);
    if (call->model)
        served_model_release(call->model);
    free(call);
}

static void plan_follow_up(struct call *call, enum purpose purpose)
{
    call->follow_up_count +=
        completion_follow_up(&call->follow_ups[call->follow_up_count], purpose, &call->completion,
                             &call->generation.answer.choices[0].reply, call->model, &call->arena);
}

static void plan_on_helper(void *context)
{
    struct call *call = context;
    const struct choice *choice = &call->generation.answer.choices[0];
    if (call->completion.request.skip_cache || choice->reply.part_count == 0)
        return;
    /* The worker went on past such an end, and cannot tell where the client's text stops. */
    if (choice->outcome == OUTCOME_STOP_STRING || choice->outcome == OUTCOME_OPEN)
        plan_follow_up(call, PURPOSE_DELIVERED);
    if (call->calls->read_ahead)
        plan_follow_up(call, PURPOSE_READ_AHEAD);
}

static void on_planned(void *context)
{
    struct call *call = context;
    for (size_t i = 0; i < call->follow_up_count; i++)
        router_send_background(call->calls->router, generation_epoch(&call->generation),
                               &call->follow_ups[i]);
    run_task(call, STAGE_WINDING_UP, free_on_helper, on_freed);
}

/* `delivered` tells that the client has all the text in the first choice's reply. */
static void wind_up(struct call *call, bool delivered)
{
    call->exchange = NULL;
    if (delivered)
        run_task(call, STAGE_WINDING_UP, plan_on_helper, on_planned);
    else
        run_task(call, STAGE_WINDING_UP, free_on_helper, on_freed);
}

static void log_generation(const struct call *call, const char *ending, const char *cause)
{
    struct buffer facts = {0};
    answer_describe(&facts, &call->generation.answer);
    log_info("request %s%s%s: %s in %.0f ms; %s%s", call->generation.answer.id,
             call->caller.name[0] ? " from " : "", call->caller.name, buffer_text(&facts).bytes,
             clock_now_ms() - call->began_ms, ending, cause);
    buffer_free(&facts);
}

static void reply_with_out(struct call *call)
{
    if (call->exchange)
        call_reply(call->exchange, HTTP_OK, JSON_TYPE, &call->out);
    wind_up(call, call->exchange && !call->function);
}

static void send_out(struct call *call)
{
    if (call->out.failed)
        exchange_abort(call->exchange);
    else
        exchange_send(call->exchange, buffer_text(&call->out));
    buffer_truncate(&call->out, 0);
}

static void send_update(struct call *call, const struct update *update)
{
    call->dialect->write_update(&call->out, &call->generation.answer, update);
    send_out(call);
}

/* Ends a call that had begun to generate. */
static void break_off(struct call *call, const struct failure *failure)
{
    if (call->completion.stream) {
        send_update(call, &(struct update){.kind = UPDATE_FAILURE, .failure = failure});
        exchange_end(call->exchange);
    } else {
        call_refuse(call->exchange, call->dialect, failure);
    }
    wind_up(call, false);
}

static void end_stream(struct call *call)
{
    send_update(call, &(struct update){.kind = UPDATE_END});
    exchange_end(call->exchange);
    wind_up(call, true);
}

static void write_on_helper(void *context)
{
    struct call *call = context;
    const struct answer *answer = &call->generation.answer;
    call->succeeded =
        !call->reading.keeps_answer || call->dialect->keep_answer(answer, &call->reading);
    if (call->succeeded && !call->completion.stream && !call->abandoned)
        call->dialect->write_answer(&call->out, answer);
}

static void on_written(void *context)
{
    struct call *call = context;
    if (!call->exchange)
        wind_up(call, call->completion.stream);
    else if (!call->succeeded)
        break_off(call, &call->failure);
    else if (call->completion.stream)
        end_stream(call);
    else
        reply_with_out(call);
}

static void conclude(struct call *call)
{
    log_generation(call, "complete", "");
    if (call->completion.stream && !call->reading.keeps_answer) {
        end_stream(call);
        return;
    }
    call->heavy |= call->completion.request.logprobs &&
                   answer_usage(&call->generation.answer).completion_tokens > HEAVY_ANSWER_TOKENS;
    run_task(call, STAGE_WRITING, write_on_helper, on_written);
}

static void on_update(void *context, const struct update *update)
{
    struct call *call = context;
    if (update->kind == UPDATE_END) {
        conclude(call);
    } else if (update->kind == UPDATE_FAILURE) {
        log_generation(call, "failed: ", update->failure->message);
        break_off(call, update->failure);
    } else if (call->completion.stream) {
        send_update(call, update);
        if (exchange_congested(call->exchange))
            generation_pause(&call->generation);
    }
}

static void on_silent(void *context)
{
    struct call *call = context;
    if (call->stage != STAGE_GENERATING)
        return;
    if (call->dialect->write_keep_alive)
        call->dialect->write_keep_alive(&call->out, &call->generation.answer);
    else
        buffer_append_string(&call->out, call->dialect->keep_alive);
    send_out(call);
}

static void on_closed(void *context)
{
    struct call *call = context;
    call->exchange = NULL;
    call->abandoned = true;
    if (call->stage == STAGE_GENERATING) {
        generation_cancel(&call->generation);
        log_generation(call, "the client hung up", "");
        wind_up(call, call->completion.stream);
    } else if (call->stage == STAGE_IN_LOBBY) {
        lobby_leave(router_lobby(call->calls->router), &call->guest);
        wind_up(call, false);
    }
}

static void on_drained(void *context)
{
    struct call *call = context;
    if (call->stage == STAGE_GENERATING)
        generation_resume(&call->generation);
}

static bool generate(struct call *call)
{
    if (!router_has_room(call->calls->router, call->model))
        return failure_set(&call->failure, FAILURE_UNAVAILABLE, NULL,
                           "the queue is full (--max-queue)");
    call->generation =
        (struct generation){.router = call->calls->router, .on_update = on_update, .context = call};
    if (!generation_start(&call->generation, &call->completion, call->model, call->context_tokens,
                          &call->arena))
        return failure_no_memory(&call->failure);
    call->generation.answer.dialect_state = call->reading.dialect_state;
    call->stage = STAGE_GENERATING;
    if (call->completion.stream) {
        exchange_stream(call->exchange);
        send_update(call, &(struct update){.kind = UPDATE_BEGIN});
    }
    return true;
}

/* No tenant's name holds a slash, and no JSON string the byte 0xFF, so not even a client of a
 * server without keys can spell another tenant's salt. */
static bool salt_with_tenant(struct call *call)
{
    struct text *salt = &call->completion.request.salt;
    if (!call->caller.tenant[0])
        return true;
    struct buffer joined = {0};
    buffer_format(&joined, "\xFF%s/", call->caller.tenant);
    buffer_append(&joined, salt->bytes, salt->length);
    salt->bytes = joined.failed ? NULL : arena_copy(&call->arena, joined.bytes, joined.length);
    salt->length = joined.length;
    buffer_free(&joined);
    return salt->bytes || failure_no_memory(&call->failure);
}

static bool prepare(struct call *call)
{
    if (call->function)
        return call->function(&call->out, &call->body);
    return call->dialect->parse(&call->completion, &call->body) && salt_with_tenant(call) &&
           completion_prepare(&call->completion, call->model, call->context_tokens, &call->arena,
                              &call->failure);
}

static void prepare_on_helper(void *context)
{
    struct call *call = context;
    call->completion = completion_defaults(call->model);
    call->succeeded = !call->abandoned && prepare(call);
}

static bool read_body(struct call *call)
{
    size_t length = evbuffer_get_length(call->source);
    struct text source = {(const char *)evbuffer_pullup(call->source, -1), length};
    call->reading = (struct reading){
        .arena = &call->arena,
        .documents = json_array(),
        .failure = &call->failure,
        .caller = &call->caller,
        .responses = call->calls->responses,
        .dialect_state = arena_alloc(&call->arena, 1, call->dialect->state_bytes),
    };
    if ((length > 0 && !source.bytes) || !call->reading.documents || !call->reading.dialect_state)
        return failure_no_memory(&call->failure);

    struct param *body = &call->body;
    body->reading = &call->reading;
    body->json = document_parse(source, &call->reading.document_bytes, &call->failure);
    if (!body->json || !param_keep(*body, body->json))
        return false;
    if (!json_is_object(body->json))
        return param_refuse(*body, "the body must be a JSON object");
    return param_text(param_member(body, "model"), &call->guest.model_name);
}

static void read_on_helper(void *context)
{
    struct call *call = context;
    call->succeeded = !call->abandoned && read_body(call);
    evbuffer_free(call->source);
}

static bool refuse_while_stopping(struct failure *failure)
{
    return failure_set(failure, FAILURE_UNAVAILABLE, NULL, "the server is stopping");
}

bool calls_can_generate(const struct calls *calls, struct failure *failure)
{
    if (calls->stopping)
        return refuse_while_stopping(failure);
    return fleet_ready_count(router_fleet(calls->router)) > 0 ||
           failure_set(failure, FAILURE_UNAVAILABLE, NULL,
                       "no worker is ready: the model is loading, or its worker is restarting");
}

/* `own_bytes` are already counted in the calls' total. One call alone is always let in. */
static bool check_room(const struct calls *calls, size_t own_bytes, struct failure *failure)
{
    if (calls->stopping)
        return refuse_while_stopping(failure);
    if (calls->held_bytes > calls->limits.held_bytes && calls->held_bytes > own_bytes)
        return failure_set(failure, FAILURE_UNAVAILABLE, NULL,
                           "the server holds as many requests as its memory allows");
    return true;
}

static void refuse(struct call *call)
{
    buffer_truncate(&call->out, 0);
    if (call->completion.stream && call->dialect->write_refusal_events)
        call->dialect->write_refusal_events(&call->out, &call->reading);
    if (call->out.length > 0) {
        exchange_stream(call->exchange);
        send_out(call);
        exchange_end(call->exchange);
    } else {
        call_refuse(call->exchange, call->dialect, &call->failure);
    }
    wind_up(call, false);
}

/* After a task that has taken memory. If not, the call has ended. */
static bool goes_on(struct call *call)
{
    hold_bytes(call, sizeof *call + call->reading.document_bytes + call->arena.used_bytes);
    if (!call->exchange) {
        wind_up(call, false);
        return false;
    }
    if (call->succeeded && check_room(call->calls, call->held_bytes, &call->failure))
        return true;
    refuse(call);
    return false;
}

static void on_prepared(void *context)
{
    struct call *call = context;
    if (!goes_on(call))
        return;
    if (call->function)
        reply_with_out(call);
    else if (!generate(call))
        refuse(call);
}

bool call_check_admission(const struct admission *admission, struct failure *failure)
{
    if (admission->verdict == ADMISSION_UNKNOWN_MODEL)
        return failure_set(failure, FAILURE_UNKNOWN_MODEL, "model", "%s", admission->cause);
    return admission->verdict == ADMISSION_GRANTED ||
           failure_set(failure, FAILURE_UNAVAILABLE, NULL, "%s", admission->cause);
}

static void on_admission(void *context, const struct admission *admission)
{
    struct call *call = context;
    if (!call_check_admission(admission, &call->failure)) {
        refuse(call);
        return;
    }
    call->reading.model = call->model = served_model_hold(admission->model);
    call->context_tokens = admission->context_tokens;
    run_task(call, STAGE_PREPARING, prepare_on_helper, on_prepared);
}

static void on_read(void *context)
{
    struct call *call = context;
    if (!goes_on(call))
        return;
    call->stage = STAGE_IN_LOBBY;
    call->guest.need = call->function ? NEED_MODEL : NEED_WORKER;
    call->guest.on_answer = on_admission;
    call->guest.context = call;
    lobby_enter(router_lobby(call->calls->router), &call->guest);
}

static bool check_size(const struct calls *calls, size_t body_bytes, struct failure *failure)
{
    return body_bytes <= calls->limits.body_bytes ||
           failure_set(failure, FAILURE_TOO_LARGE, NULL,
                       "the body has %zu bytes, and the limit is %zu", body_bytes,
                       calls->limits.body_bytes);
}

static bool check_key_limit(const struct calls *calls, const struct caller *caller,
                            struct failure *failure)
{
    if (caller->max_requests == 0)
        return true;
    uint32_t count = 0;
    const struct call *call;
    LIST_FOREACH (call, &calls->open, siblings)
        count += call->exchange && !call->function && strcmp(call->caller.name, caller->name) == 0;
    return count < caller->max_requests ||
           failure_set(failure, FAILURE_TOO_MANY, NULL,
                       "this API key already has its limit of requests at once, which is %u",
                       caller->max_requests);
}

static struct call *create_call(struct evbuffer *body, struct failure *failure)
{
    struct call *call = calloc(1, sizeof *call);
    struct evbuffer *taken = evbuffer_new();
    if (call && taken && evbuffer_add_buffer(taken, body) == 0) {
        call->source = taken;
        return call;
    }
    if (taken)
        evbuffer_free(taken);
    free(call);
    failure_no_memory(failure);
    return NULL;
}

void calls_begin(struct calls *calls, struct exchange *exchange, const struct caller *caller,
                 const struct dialect *dialect, call_function *function)
{
    struct failure failure;
    size_t body_bytes = evbuffer_get_length(exchange_body(exchange));
    bool admitted = check_size(calls, body_bytes, &failure) && check_room(calls, 0, &failure) &&
                    (function || check_key_limit(calls, caller, &failure));
    struct call *call = admitted ? create_call(exchange_body(exchange), &failure) : NULL;
    if (!call) {
        call_refuse(exchange, dialect, &failure);
        return;
    }

    call->calls = calls;
    call->exchange = exchange;
    call->began_ms = clock_now_ms();
    call->caller = *caller;
    call->dialect = dialect;
    call->function = function;
    call->heavy = body_bytes > HEAVY_BODY_BYTES;
    hold_bytes(call, sizeof *call + body_bytes);
    LIST_INSERT_HEAD(&calls->open, call, siblings);
    exchange_watch(exchange, (struct exchange_watcher){on_closed, on_drained, on_silent, call});
    run_task(call, STAGE_READING, read_on_helper, on_read);
}

void calls_stop(struct calls *calls)
{
    struct failure failure;
    calls->stopping = true;
    refuse_while_stopping(&failure);
    struct call *call;
    LIST_FOREACH (call, &calls->open, siblings) {
        if (call->stage == STAGE_GENERATING) {
            generation_cancel(&call->generation);
            on_update(call, &(struct update){.kind = UPDATE_FAILURE, .failure = &failure});
        } else if (call->stage == STAGE_IN_LOBBY) {
            lobby_leave(router_lobby(calls->router), &call->guest);
            call->failure = failure;
            refuse(call);
        }
    }
}
