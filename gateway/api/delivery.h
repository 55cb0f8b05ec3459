/* The second half of a call's life: all that its client is sent, and what follows. Event loop
 * only. */
#pragma once

#include "gateway/api/call.h"

/* From now on, a client that leaves ends the call as soon as no task is out. */
void delivery_watch(struct call *call);
/* Generates the prepared completion, and sees the call to its end. If not, it sets the failure. */
bool delivery_start(struct call *call);
/* Breaks off a call that waits for a worker or runs on one. Others go on. */
void delivery_stop(struct call *call, const struct failure *failure);

/* Each of these ends the call: with `out`, with its failure, or with no word. */
void delivery_reply(struct call *call);
void delivery_refuse(struct call *call);
/* `delivered` tells that the client has all the text in the first choice's reply. */
void delivery_wind_up(struct call *call, bool delivered);
