/* limits THREADS
 *
 * Prints what no kernel can pass on this machine, as JSON: the bytes a second that the threads read
 * from memory, and the products of bytes a second that they add up. Each is the best of a few
 * tries. It is built once for each instruction set. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/clock.h"
#include "common/thread_pool.h"
#include "worker/backend/cpu/simd_dot.h"

enum {
    TRIES = 8,
    TASKS_A_THREAD = 8,
    TASK_BYTES = 64 * MIB,
    STREAMS = 4,
    TASK_STEPS = 1 << 21,
    CHAINS = 12, /* hide the latency of a product */
};

PRIMITIVE void read_memory(const volatile uint8_t *memory, uint32_t task, size_t streams)
{
    memory += (size_t)task * TASK_BYTES;
    for (size_t i = 0; i < TASK_BYTES / streams; i += CACHE_LINE_BYTES) {
        UNROLL
        for (size_t stream = 0; stream < streams; stream++)
            (void)memory[stream * (TASK_BYTES / streams) + i];
    }
}

/* Processors differ in which of these two is faster. */
static void read_in_order(const void *context, uint32_t task, UNUSED uint32_t thread)
{
    read_memory(context, task, 1);
}

static void read_in_streams(const void *context, uint32_t task, UNUSED uint32_t thread)
{
    read_memory(context, task, STREAMS);
}

static void multiply(const void *context, UNUSED uint32_t task, UNUSED uint32_t thread)
{
    const volatile vint *operands = context;
    vpartial sums[CHAINS] = {0};
    for (size_t step = 0; step < TASK_STEPS; step++) {
        vint inputs = operands[CHAINS];
        UNROLL
        for (size_t i = 0; i < CHAINS; i++)
            sums[i] = dot_step(sums[i], operands[i], inputs, 4);
    }
    UNROLL
    for (size_t i = 0; i < CHAINS; i++) {
        UNUSED volatile vpartial kept = sums[i];
    }
}

static double tasks_a_second(struct thread_pool *threads, size_t task_count,
                             task_function *function, const void *memory)
{
    double least_ms = INFINITY;
    for (int i = 0; i < TRIES; i++) {
        double start_ms = clock_now_ms();
        thread_pool_run(threads, task_count, function, memory);
        least_ms = fmin(least_ms, clock_now_ms() - start_ms);
    }
    return (double)task_count * 1000 / least_ms;
}

int main(int argc, char **argv)
{
    struct error error;
    size_t thread_count = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    size_t task_count = thread_count * TASKS_A_THREAD;
    size_t bytes = task_count * TASK_BYTES;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct thread_pool *threads =
        memory == MAP_FAILED ? NULL : thread_pool_start((uint32_t)thread_count, &error);
    if (!threads) {
        fprintf(stderr, "usage: limits THREADS, with %zu MiB of memory free for each\n",
                TASKS_A_THREAD * (TASK_BYTES / MIB));
        return EXIT_FAILURE;
    }
    madvise(memory, bytes, MADV_HUGEPAGE);
    memset(memory, 1, bytes);
    double reads = fmax(tasks_a_second(threads, task_count, read_in_order, memory),
                        tasks_a_second(threads, task_count, read_in_streams, memory));
    printf("{\"bytes\": %.0f, \"products\": %.0f}\n", reads * TASK_BYTES,
           tasks_a_second(threads, task_count, multiply, memory) * TASK_STEPS * CHAINS *
               VECTOR_BYTES);
    thread_pool_stop(threads);
    return EXIT_SUCCESS;
}
