/* The dogear program: finds the command, parses its options and runs it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "gateway/cli/cache.h"
#include "gateway/cli/serve.h"
#include "gateway/gateway.h"

struct command {
    const char *name;
    const char *summary;
    enum program program;
    bool (*run)(struct settings *settings, struct error *error);
};

static bool run_gateway(struct settings *settings, struct error *error)
{
    return gateway_run(settings, error);
}

static const struct command commands[] = {
    {"serve", "serve a model: a gateway, and one worker a device", PROGRAM_SERVE, serve_run},
    {"gateway", "run only the gateway, for workers that are started apart", PROGRAM_GATEWAY,
     run_gateway},
    {"cache", "list, drop, verify or purge what a running server holds", PROGRAM_CACHE, cache_run},
};

static void print_usage(FILE *file)
{
    fputs("Usage: dogear COMMAND [OPTION...]\n\n", file);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(file, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'dogear COMMAND --help' lists a command's options.\n", file);
}

static int run_command(const struct command *command, int count, char **arguments)
{
    struct settings settings;
    struct error error;
    bool succeeded = settings_parse(&settings, command->program, count, arguments, &error);
    if (succeeded) {
        log_start(command->name, settings.verbose ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO);
        succeeded = command->run(&settings, &error);
    }
    settings_free(&settings);
    return succeeded ? EXIT_SUCCESS : error_report(&error);
}

int main(int count, char **arguments)
{
    if (count < 2) {
        print_usage(stderr);
        return EXIT_DO_NOT_RESTART;
    }

    const char *name = arguments[1];
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return run_command(&commands[i], count - 2, arguments + 2);
    }
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    /* Every command answers this alike. */
    if (strcmp(name, "--version") == 0)
        return run_command(&commands[0], 1, arguments + 1);
    log_error("there is no command '%s'; see dogear --help", name);
    return EXIT_DO_NOT_RESTART;
}
