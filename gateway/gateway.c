#include "gateway/gateway.h"

#include <signal.h>
#include <sodium.h>
#include <sys/resource.h>

#include "common/file.h"
#include "common/log.h"
#include "gateway/api/api.h"
#include "gateway/bounds.h"
#include "gateway/http/listener.h"
#include "gateway/timeval.h"

enum { FAREWELL_MS = 100 }; /* for the last words to reach open connections */

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

/* evhttp refuses an upload with a page of its own, so its limit lies above the one that we word. */
static const struct gateway_limits LIMITS = {
    .http = {.upload_bytes = 64 * MIB,
             .backlog_bytes = MIB,
             .idle_ms = 120000,
             .keep_alive_ms = 10000},
    .calls = {.body_bytes = 32 * MIB, .held_bytes = GIB},
    .worker_wait_ms = 120000,
};

struct gateway {
    struct event_base *base;
    struct event *stop_events[COUNT_OF(STOP_SIGNALS)];
    struct buffer chat_template;
    struct access access;
    struct calls calls;
    struct listener *listener;
};

static void on_libevent_log(int severity, const char *message)
{
    log_write(severity >= EVENT_LOG_WARN ? LOG_LEVEL_WARNING : LOG_LEVEL_DEBUG, "libevent: %s",
              message);
}

static void on_stop_signal(evutil_socket_t number UNUSED, short what UNUSED, void *context)
{
    struct gateway *gateway = context;
    struct timeval farewell = timeval_of_ms(LIST_EMPTY(&gateway->calls.open) ? 0 : FAREWELL_MS);
    log_info("stopping");
    calls_stop(&gateway->calls);
    event_base_loopexit(gateway->base, &farewell);
}

static void on_exchange(void *context, struct exchange *exchange)
{
    struct gateway *gateway = context;
    api_handle(exchange, &gateway->access, &gateway->calls);
}

/* Each connection takes a descriptor, and the usual soft limit only exists for select's sake. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static bool start_loop(struct gateway *gateway, struct error *error)
{
    signal(SIGPIPE, SIG_IGN);
    raise_descriptor_limit();
    event_set_log_callback(on_libevent_log);
    json_object_seed(0); /* before threads race to do it */
    if (sodium_init() < 0)
        return error_system(error, "cannot start libsodium");
    gateway->base = event_base_new();
    if (!gateway->base)
        return error_system(error, "cannot create the event loop");

    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) {
        gateway->stop_events[i] =
            evsignal_new(gateway->base, STOP_SIGNALS[i], on_stop_signal, gateway);
        if (!gateway->stop_events[i] || event_add(gateway->stop_events[i], NULL) != 0)
            return error_system(error, "cannot handle signals");
    }
    return true;
}

static bool read_files(struct gateway *gateway, const struct settings *settings,
                       struct error *error)
{
    if (settings->api_key_file &&
        !access_load_keys(&gateway->access, settings->api_key_file, error))
        return error_context(error, "--api-key-file");
    if (!settings->chat_template)
        return true;
    if (!file_read_text(&gateway->chat_template, settings->chat_template, error))
        return error_context(error, "--chat-template");
    if (gateway->chat_template.length == 0)
        return error_input(error, "--chat-template: %s is empty", settings->chat_template);
    return prompt_check_template(buffer_text(&gateway->chat_template), error) ||
           error_context(error, "--chat-template: %s", settings->chat_template);
}

static bool start_serving(struct gateway *gateway, const struct settings *settings,
                          const struct gateway_limits *limits, struct error *error)
{
    struct listener_options listening = {settings->host, settings->port, &limits->http, on_exchange,
                                         gateway};
    struct router_options routing = {
        .runtime_dir = settings->runtime_dir,
        .chat_template = {gateway->chat_template.bytes, gateway->chat_template.length},
        .worker_wait_ms = limits->worker_wait_ms,
    };
    gateway->calls =
        (struct calls){.limits = limits->calls, .read_ahead = !settings->no_read_ahead};

    gateway->listener = listener_open(gateway->base, &listening, error);
    if (!gateway->listener)
        return false;
    gateway->calls.helpers = helpers_create(gateway->base, error);
    if (!gateway->calls.helpers)
        return false;
    gateway->calls.router = router_create(gateway->base, &routing, error);
    if (!gateway->calls.router)
        return false;

    gateway->access.loopback = listener_is_loopback(gateway->listener);
    if (!gateway->access.loopback && !settings->api_key_file)
        log_warning("anyone who can reach this machine can use the server: see --api-key-file");
    log_info("listening on %s", listener_url(gateway->listener));
    return true;
}

/* Closing the connections ends the last calls, whose tasks in turn need the router. */
static void close_gateway(struct gateway *gateway)
{
    listener_close(gateway->listener);
    helpers_destroy(gateway->calls.helpers);
    router_destroy(gateway->calls.router);
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++) {
        if (gateway->stop_events[i])
            event_free(gateway->stop_events[i]);
    }
    if (gateway->base)
        event_base_free(gateway->base);
    access_free(&gateway->access);
    buffer_free(&gateway->chat_template);
}

bool gateway_run_within(const struct settings *settings, const struct gateway_limits *limits,
                        struct error *error)
{
    struct gateway gateway = {0};
    bool served = start_loop(&gateway, error) && read_files(&gateway, settings, error) &&
                  start_serving(&gateway, settings, limits, error);
    if (served && event_base_dispatch(gateway.base) < 0)
        served = error_system(error, "the event loop failed");
    close_gateway(&gateway);
    return served;
}

bool gateway_run(const struct settings *settings, struct error *error)
{
    return gateway_run_within(settings, &LIMITS, error);
}
