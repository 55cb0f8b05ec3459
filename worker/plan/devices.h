/* From the settings and the devices' free memory to the split that a worker runs with, and to the
 * workers that a host's cards make. Each logs the reason for what it chose. */
#pragma once

#include <stdio.h>

#include "worker/plan/rehearsal.h"

/* Opens what --device names. Close the split whether or not this succeeds. */
bool devices_open(struct split *split, const struct settings *settings, struct error *error);
/* Gives the devices their layers, and opens the host if it gets experts. */
bool devices_divide(struct split *split, const struct wish *wish, struct error *error);
void devices_close(struct split *split);

/* Writes a value of --device for each worker that these cards are worth, one a line. */
bool devices_group(FILE *stream, uint32_t card_count, const struct wish *wish, struct error *error);
