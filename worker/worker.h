/* A model on its device, with an engine to run it. */
#pragma once

#include "worker/engine/engine.h"

struct worker {
    const struct settings *settings;
    struct backend *backend;
    struct model model;
    struct key identity;
    struct model_card card;
    struct control_vectors vectors;
    struct engine *engine;
    struct arena arena;
};

struct backend *worker_open_backend(const struct settings *settings, struct error *error);
struct model_options worker_model_options(const struct settings *settings);

/* Borrows the settings. `path` is the model's. Close the worker whether or
 * not this succeeds. */
bool worker_open(struct worker *worker, const struct settings *settings, const char *path,
                 poll_function *poll, void *context, struct error *error);
void worker_close(struct worker *worker);
