/* Attention, as the MTP head sees it. */
#pragma once

#include "worker/model/pass.h"

/* Runs only as much of the layer's mixer as adds to the pages. */
void attention_append_keys(struct pass *pass, const struct layer *layer);
