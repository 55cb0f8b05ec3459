/* The pool's or the disk's part of an outline. Any thread but the engine's. */
#pragma once

#include "worker/cache/outline.h"
#include "worker/cache/parked/store.h"

/* False when memory ran out. */
bool sketch_store(struct outline *outline, struct store *store);
