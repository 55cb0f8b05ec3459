/* The server-sent events of a response. These are the members of a dialect that write them. */
#pragma once

#include "gateway/api/dialect.h"

void responses_write_update(struct buffer *out, const struct answer *answer,
                            const struct update *update);
void responses_write_keep_alive(struct buffer *out, const struct answer *answer);
void responses_write_refusal(struct buffer *out, const struct reading *reading);
