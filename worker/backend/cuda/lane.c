/* Copies for other threads than the engine's, and the pinned memory that makes them fast.
 *
 * A lane is a stream that never waits for the device's main one. Steps are recorded in thread-local
 * mode, so nothing that another thread calls here can spoil a recording. */
#include <stdlib.h>

#include "worker/backend/cuda/device.h"

struct lane {
    struct cuda *cuda;
    cudaStream_t stream;
};

static struct lane *open_lane(struct backend *backend, struct error *error)
{
    struct lane *lane = malloc(sizeof *lane);
    if (!lane) {
        error_no_memory(error);
        return NULL;
    }
    lane->cuda = cuda_enter(backend);
    cudaError_t status = cudaStreamCreateWithFlags(&lane->stream, cudaStreamNonBlocking);
    if (!cuda_failed(lane->cuda, status, "create a stream", error))
        return lane;
    free(lane);
    return NULL;
}

static void carry(struct lane *lane, void *to, const void *from, size_t bytes,
                  enum lane_direction direction)
{
    const struct queue *queue = &cuda_enter(&lane->cuda->backend)->queue;
    enum cudaMemcpyKind kind =
        direction == LANE_TO_HOST ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice;
    if (bytes > 0)
        queue_check(queue, cudaMemcpyAsync(to, from, bytes, kind, lane->stream), "a lane's copy");
}

static void arrive(struct lane *lane)
{
    const struct queue *queue = &cuda_enter(&lane->cuda->backend)->queue;
    queue_check(queue, cudaStreamSynchronize(lane->stream), "a lane's copy");
}

static void close_lane(struct lane *lane)
{
    arrive(lane);
    queue_check(&lane->cuda->queue, cudaStreamDestroy(lane->stream), "closing a lane");
    free(lane);
}

static bool pin(struct backend *backend, void *host, size_t bytes, struct error *error)
{
    struct cuda *cuda = cuda_enter(backend);
    cudaError_t status = cudaHostRegister(host, bytes, cudaHostRegisterPortable);
    /* The runtime also keeps a failure for whoever asks next. */
    (void)cudaGetLastError();
    return !cuda_failed(cuda, status, "pin host memory", error);
}

static void unpin(struct backend *backend, void *host)
{
    const struct queue *queue = &cuda_enter(backend)->queue;
    queue_check(queue, cudaHostUnregister(host), "unpinning host memory");
}

void cuda_add_lanes(struct backend_table *table)
{
    table->open_lane = open_lane;
    table->close_lane = close_lane;
    table->carry = carry;
    table->arrive = arrive;
    table->pin = pin;
    table->unpin = unpin;
}
