/* The caller waits for tasks, never for threads, so one that the system has put aside delays
 * nothing unless it holds a task. */
#include "worker/backend/cpu/threads.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

enum { SPINS_BETWEEN_YIELDS = 256 };

/* Longer than the gap between two decode steps. */
static const double SPIN_MS = 1;

struct threads {
    /* The job. Only a thread that has claimed one of its tasks reads these. */
    task_function *function;
    const void *context;
    int64_t task_count;

    _Alignas(CACHE_LINE_BYTES) _Atomic int64_t unclaimed;
    _Atomic int64_t unfinished;

    _Alignas(CACHE_LINE_BYTES) _Atomic uint32_t job_number;
    _Atomic uint32_t sleepers;
    _Atomic bool stopping;

    _Atomic uint32_t last_number;
    uint32_t helper_count;
    pthread_t helpers[];
};

/* Returns whether it gave up the core. */
static bool spin(unsigned round)
{
    if (round % SPINS_BETWEEN_YIELDS == 0) {
        sched_yield();
        return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    return false;
}

static void work(struct threads *threads, uint32_t thread)
{
    for (int64_t left; (left = atomic_fetch_sub(&threads->unclaimed, 1)) > 0;) {
        threads->function(threads->context, (uint32_t)(threads->task_count - left), thread);
        atomic_fetch_sub(&threads->unfinished, 1);
    }
}

static void await_job_after(struct threads *threads, uint32_t seen)
{
    double sleep_at_ms = clock_now_ms() + SPIN_MS;
    for (unsigned round = 1; threads->job_number == seen; round++) {
        if (spin(round) && clock_now_ms() > sleep_at_ms) {
            threads->sleepers++;
            syscall(SYS_futex, &threads->job_number, FUTEX_WAIT_PRIVATE, seen, NULL);
            threads->sleepers--;
        }
    }
}

static void announce_job(struct threads *threads)
{
    threads->job_number++;
    if (threads->sleepers > 0)
        syscall(SYS_futex, &threads->job_number, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void *help(void *context)
{
    struct threads *threads = context;
    uint32_t thread = ++threads->last_number;
    for (;;) {
        uint32_t seen = threads->job_number;
        if (threads->stopping)
            return NULL;
        work(threads, thread);
        await_job_after(threads, seen);
    }
}

struct threads *threads_start(uint32_t count, struct error *error)
{
    size_t bytes = round_up(sizeof(struct threads) + count * sizeof(pthread_t), CACHE_LINE_BYTES);
    struct threads *threads = aligned_alloc(CACHE_LINE_BYTES, bytes);
    if (!threads) {
        error_no_memory(error);
        return NULL;
    }
    memset(threads, 0, bytes);

    for (; threads->helper_count + 1 < count; threads->helper_count++) {
        int status = pthread_create(&threads->helpers[threads->helper_count], NULL, help, threads);
        if (status != 0) {
            error_system(error, "cannot start %u threads: %s", count, strerror(status));
            threads_stop(threads);
            return NULL;
        }
    }
    return threads;
}

void threads_stop(struct threads *threads)
{
    threads->stopping = true;
    announce_job(threads);
    for (uint32_t i = 0; i < threads->helper_count; i++)
        pthread_join(threads->helpers[i], NULL);
    free(threads);
}

void threads_run(struct threads *threads, size_t task_count, task_function *function,
                 const void *context)
{
    if (task_count == 1) {
        function(context, 0, 0);
        return;
    }
    threads->function = function;
    threads->context = context;
    threads->task_count = (int64_t)task_count;
    threads->unfinished = (int64_t)task_count;
    threads->unclaimed = (int64_t)task_count;
    announce_job(threads);

    work(threads, 0);
    for (unsigned round = 1; threads->unfinished > 0; round++)
        spin(round);
}
