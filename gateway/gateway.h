/* The gateway process: serves HTTP and drives the workers that it finds in the runtime directory.
 */
#pragma once

#include "common/settings.h"

/* Serves until SIGTERM or SIGINT, whose handlers it sets; SIGPIPE is ignored from then on. False
 * if it could not start, or its loop failed. */
bool gateway_run(const struct settings *settings, struct error *error);
