/* dogear-worker: one model's weights, cache and sampling, behind one socket. */
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>

#include "common/log.h"
#include "worker/server.h"
#include "worker/worker.h"

static bool run(struct settings *settings, struct error *error)
{
    settings_start_log(settings, "dogear-worker");
    if (settings->list_devices)
        return worker_list_devices(stdout, settings, error);
    const char *source = arena_format(&settings->arena, "worker %s", settings->name);
    if (!source)
        return error_no_memory(error);
    settings_start_log(settings, source);
    return settings->dry_run ? worker_print_plan(stdout, settings, error)
                             : server_run(settings, error);
}

int main(int count, char **arguments)
{
    struct settings settings;
    struct error error;
    signal(SIGPIPE, SIG_IGN);
    /* A request reserves room for its longest reply, which takes no memory until it is written if
     * it has a mapping of its own. Left alone, malloc would raise this limit, and clear used
     * memory. */
    mallopt(M_MMAP_THRESHOLD, 128 * KIB);
    log_start("dogear-worker", LOG_LEVEL_INFO);
    bool ran = settings_parse(&settings, PROGRAM_WORKER, count - 1, arguments + 1, &error) &&
               run(&settings, &error);
    int status = ran ? EXIT_SUCCESS : error_report(&error);
    settings_free(&settings);
    return status;
}
