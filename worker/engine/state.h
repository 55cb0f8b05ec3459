/* The engine's insides, shared by its three files: engine.c takes requests, schedule.c decides
 * which run, and step.c runs them. A sequence is in exactly one queue, and has a lease only in
 * `running`. */
#pragma once

#include "worker/engine/batcher.h"
#include "worker/engine/engine.h"

TAILQ_HEAD(sequence_list, sequence);

struct queue {
    struct sequence_list list; /* oldest first */
    uint32_t count;
};

struct engine {
    struct engine_parts parts;
    struct budget budget;
    struct cache cache;
    struct batcher batcher;
    struct lexicon lexicon;

    struct queue running; /* foreground sequences, or else one background sequence */
    struct queue waiting;
    struct queue background;

    struct request_event *events; /* of this step */
    uint32_t event_count;
    struct draw *draws;    /* [parallel] */
    struct drawn *results; /* [parallel] */
    struct statistics totals;
    struct arena arena;
};

/* A sequence's STARTED, TOKEN and FINISHED. */
enum { MAX_EVENTS_A_SEQUENCE = 3 };

/* Safe against removing `item` in the body. */
#define FOR_QUEUE(item, queue)                                                                     \
    for (struct sequence * (item) = TAILQ_FIRST(&(queue)->list), *following = NULL;                \
         (item) && (following = TAILQ_NEXT(item, link), true); (item) = following)

static inline void queue_append(struct queue *queue, struct sequence *sequence)
{
    TAILQ_INSERT_TAIL(&queue->list, sequence, link);
    queue->count++;
}

static inline void queue_remove(struct queue *queue, struct sequence *sequence)
{
    TAILQ_REMOVE(&queue->list, sequence, link);
    queue->count--;
}

static inline struct request_event *
engine_emit(struct engine *engine, const struct sequence *sequence, enum event_kind kind)
{
    struct request_event *event = &engine->events[engine->event_count++];
    *event = (struct request_event){.id = sequence->id, .kind = kind};
    return event;
}

/* Leaves every running sequence with pages for all its tokens. */
void schedule_update(struct engine *engine);
/* Ends a running sequence, with a last checkpoint of that kind unless it is CHECKPOINT_NONE. */
void schedule_retire(struct engine *engine, struct sequence *sequence, enum checkpoint_kind kind);
void schedule_fail(struct engine *engine, struct sequence *sequence, const char *reason);

/* Some sequence must be running. */
void step_run(struct engine *engine);
