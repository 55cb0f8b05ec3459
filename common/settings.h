/* Every option of every program, in one table that yields parsing, --help and the config file. */
#pragma once

#include "common/arena.h"
#include "common/error.h"

enum program {
    PROGRAM_SERVE = 1 << 0,
    PROGRAM_GATEWAY = 1 << 1,
    PROGRAM_WORKER = 1 << 2,
};

/* A size that was not given, and that the worker derives from the machine. */
#define SIZE_AUTOMATIC SIZE_MAX

struct string_list {
    const char **items;
    size_t count;
};

/* A count of 0 or a NULL string was not given. */
struct settings {
    const char *runtime_dir; /* always set: follows XDG by default */
    bool verbose;

    const char *devices;

    const char *host;
    uint32_t port; /* 0 lets the system pick one, which is logged */
    const char *api_key_file;
    const char *chat_template;
    bool no_read_ahead;

    const char *model;
    const char *model_name; /* what clients see; derived from `model` by default */
    const char *device;
    const char *name;
    uint32_t threads;
    uint32_t max_context;
    uint32_t parallel;
    uint32_t chunk;
    size_t device_cache;
    const char *numerics; /* "exact" or "fast" */

    struct arena arena;
};

/* Reads the arguments after the program's name, and any --config file; arguments win. Prints and
 * exits for --help and --version. Free the settings whether or not this succeeds. */
bool settings_parse(struct settings *settings, enum program program, int count, char **arguments,
                    struct error *error);
void settings_free(struct settings *settings);
