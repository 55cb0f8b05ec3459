/* A tier that outlasts the worker: a shelf, and this process's catalog of it. Any thread. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/clock.h"
#include "worker/cache/parked/census.h"

struct store {
    struct shelf *shelf;
    struct store *below;               /* takes what this one must drop, or NULL */
    const _Atomic double *deadline_ms; /* for writing */

    pthread_mutex_t refreshing; /* before `mutex`; guards the next three */
    uint64_t seen_stamp;
    double listed_ms;
    bool writing; /* a thread has the writer's lock, and keeps the catalog right by itself */

    pthread_mutex_t mutex; /* guards the next four; no I/O under it */
    struct catalog catalog;
    bool seen_unfinished; /* a writer was at work, or had died at it */
    uint64_t announced_version;
    struct error trouble; /* of the latest write; the message is empty if that went well */

    _Atomic uint64_t capacity_bytes;
    _Atomic uint64_t bookmarked_bytes;
    _Atomic uint64_t written_bytes;
    _Atomic uint64_t damaged_entries;
};

/* Takes the shelf, also on failure. */
struct store *store_create(struct shelf *shelf, enum tier tier, const _Atomic double *deadline_ms,
                           struct error *error);
void store_destroy(struct store *store);

static inline const char *store_name(const struct store *store)
{
    return tier_name(store->catalog.tier);
}

static inline bool store_out_of_time(const struct store *store)
{
    return clock_now_ms() > *store->deadline_ms;
}

/* Learns what others have done to the shelf. Quick if they have done nothing. */
void store_refresh(struct store *store);
/* The same, trusting nothing that it remembers. */
void store_doubt(struct store *store);
/* For the holder of the writer's lock, who has `refreshing`: makes the catalog exact. */
bool store_catch_up(struct store *store, uint64_t stamp, struct error *error);
/* Enters an item in the catalog, as damaged if it is. */
bool store_load(struct store *store, const struct shelf_item *item, struct error *error);
/* Reads the item's header again, as store_pour does its payload. */
void store_check_head(struct store *store, const struct shelf_item *item);

/* False when memory ran out. */
bool store_census(struct store *store, struct census *census);
/* Of the entry's last page. Free the parcel's arena either way. */
bool store_make_parcel(struct store *store, struct key id, struct parcel *parcel);
void store_touch(struct store *store, struct key id, uint64_t used_ms);

/* Keeps the entry and all that it needs from eviction, until the descriptor is closed. It is -1 if
 * that cannot be done, and reading is then as safe but may fail. */
int store_hold(struct store *store, struct key id);

/* The context of store_pour. */
struct store_reader {
    struct store *store;
    uint8_t *scratch; /* WINDOW_BYTES */
};

/* A unit_source. It logs an entry that is damaged, which nothing will find again. `sink` may be
 * NULL, to check only. */
bool store_pour(void *reader, const struct parcel *parcel, uint32_t first, uint32_t end,
                unit_sink *sink, void *sink_context, struct error *error);
