/* Learns what a template does with a chat by rendering a few small ones. */
#pragma once

#include "gateway/prompt/rendering.h"

/* Fills in the rest of a format that has its template and tokens. `source` is the template's. */
bool probe_format(struct chat_format *format, struct text source, struct error *error);
