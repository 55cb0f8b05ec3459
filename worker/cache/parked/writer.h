/* One turn at a store's writer's lock, which all processes share. While it lasts the catalog is
 * exact, so the budget holds whoever else writes there. Background threads only: it may wait. */
#pragma once

#include "worker/cache/parked/journal.h"
#include "worker/cache/parked/ledger.h"
#include "worker/cache/parked/store.h"

struct writer {
    struct store *store;
    int fd;
    struct ledger ledger;
    struct journal journal;
    struct census census; /* as of writer_begin or the latest writer_sweep */
};

/* Sweeps too. Call writer_end only after success. */
bool writer_begin(struct writer *writer, struct store *store, struct error *error);
void writer_end(struct writer *writer);

/* Removes what is damaged, broken or too old, and the pages that nobody needs or holds. */
bool writer_sweep(struct writer *writer, struct error *error);
/* Whoever holds it or not. */
bool writer_remove(struct writer *writer, const struct resident *resident, struct error *error);

/* Whether the day's limit allows that many more bytes. */
bool writer_may_write(const struct writer *writer, uint64_t bytes, struct error *error);

/* Where the payload of an entry comes from. */
struct payload {
    const struct unit_source *source;
    const struct parcel *parcel;
    uint32_t first_unit;
    uint32_t end_unit;
};

/* The caller has made room. `head` is the entry's, encoded. */
bool writer_add(struct writer *writer, struct shelf_item item, struct text head,
                const struct payload *payload, struct error *error);
