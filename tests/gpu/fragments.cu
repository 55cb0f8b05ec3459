/* fragments DEVICE_INDEX
 *
 * Checks that the instructions in ptx.cuh do what its comments say, with small integers that every
 * format holds exactly. The emulator and the kernels could share one misreading of the PTX manual,
 * so this is the first thing to run on a real card. */
#include <stdio.h>
#include <stdlib.h>

#include "common/half.h"
#include "worker/backend/cuda/kernel.cuh"

namespace
{

struct Results {
    float sums[WARP][4];
    uint32_t loaded[WARP][4];
    uint32_t transposed[WARP][4];
    uint32_t arithmetic[4];
    float powers[3];
    float widened[2];
};

struct Memory {
    alignas(16) uint16_t matrices[4][8][8]; /* each value is its own index */
    Results results;
};

__host__ DEVICE float a_at(uint32_t row, uint32_t depth)
{
    return static_cast<float>((row * 31 + depth * depth * 7 + row * depth) % 23) - 11;
}

__host__ DEVICE float b_at(uint32_t depth, uint32_t column)
{
    return static_cast<float>((depth * 13 + column * column * 5 + depth * column * 3) % 19) - 9;
}

__global__ void exercise(Memory *memory)
{
    begin_kernel();
    Results &results = memory->results;
    uint32_t lane = lane_index();
    uint32_t g = lane / 4;
    uint32_t t = lane % 4 * 2;

    uint32_t a[4];
    float sums[4];
    for (uint32_t i = 0; i < 4; i++) {
        uint32_t row = g + i % 2 * 8;
        a[i] = halves_from_floats(a_at(row, t + i / 2 * 8), a_at(row, t + i / 2 * 8 + 1));
        sums[i] = static_cast<float>(lane * 4 + i);
    }
    mma(sums, a, halves_from_floats(b_at(t, g), b_at(t + 1, g)),
        halves_from_floats(b_at(t + 8, g), b_at(t + 9, g)));

    /* The last row is copied as zeros. */
    uint4 *row = shared_memory<uint4>() + lane;
    copy_to_shared<16>(row, memory->matrices[lane / 8][lane % 8], lane == WARP - 1);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    uint32_t loaded[4];
    uint32_t transposed[4];
    load_matrices(loaded, row);
    load_matrices_transposed(transposed, row);
    for (uint32_t i = 0; i < 4; i++) {
        results.sums[lane][i] = sums[i];
        results.loaded[lane][i] = loaded[i];
        results.transposed[lane][i] = transposed[i];
    }
    if (lane != 1)
        return;

    auto one = static_cast<float>(lane); /* unknown to the compiler */
    uint32_t x = halves_from_floats(3 * one, -5);
    uint32_t y = halves_from_floats(7, 2 * one);
    results.arithmetic[0] = halves_subtract(x, y);
    results.arithmetic[1] = halves_multiply(x, y);
    results.arithmetic[2] = halves_multiply_add(x, y, y);
    results.arithmetic[3] = mask_and_merge(0xf0f0 * lane, 0xcccc, 0xaaaa);
    results.widened[0] = halves_to_floats(x).x;
    results.widened[1] = halves_to_floats(x).y;
    results.powers[0] = fast_exp2(one - 1);
    results.powers[1] = fast_exp2(-INFINITY * one);
    results.powers[2] = fast_exp2(-3 * one);
}

bool mma_is_right(const Results &results)
{
    for (uint32_t index = 0; index < WARP * 4; index++) {
        uint32_t lane = index / 4;
        uint32_t i = index % 4;
        auto sum = static_cast<float>(index);
        for (uint32_t depth = 0; depth < 16; depth++)
            sum += a_at(lane / 4 + i / 2 * 8, depth) * b_at(depth, lane % 4 * 2 + i % 2);
        if (results.sums[lane][i] != sum)
            return false;
    }
    return true;
}

bool load_is_right(const uint32_t (&fragments)[WARP][4], bool transposed)
{
    for (uint32_t index = 0; index < WARP * 8; index++) {
        uint32_t lane = index / 8;
        uint32_t matrix = index / 2 % 4;
        uint32_t along = lane % 4 * 2 + index % 2;
        uint32_t value = matrix * 64 + (transposed ? along * 8 + lane / 4 : lane / 4 * 8 + along);
        if ((fragments[lane][matrix] >> index % 2 * 16 & 0xffff) != (value < 248 ? value : 0))
            return false;
    }
    return true;
}

uint32_t pair_of(float low, float high)
{
    return half_from_float(low) | uint32_t{half_from_float(high)} << 16;
}

bool report(const char *what, bool is_right)
{
    printf("%-22s %s\n", what, is_right ? "ok" : "WRONG");
    return is_right;
}

bool check(const Results &results)
{
    const uint32_t arithmetic[] = {pair_of(-4, -7), pair_of(21, -10), pair_of(28, -8), 0xeaea};
    bool all = report("mma", mma_is_right(results));
    all &= report("ldmatrix and cp.async", load_is_right(results.loaded, false));
    all &= report("ldmatrix.trans", load_is_right(results.transposed, true));
    all &= report("f16 pairs", memcmp(results.arithmetic, arithmetic, sizeof arithmetic) == 0 &&
                                   results.widened[0] == 3 && results.widened[1] == -5);
    all &= report("ex2", results.powers[0] == 1 && results.powers[1] == 0 &&
                             fabsf(results.powers[2] - 0.125F) < 1e-7F);
    return all;
}

} // namespace

int main(int count, char **arguments)
{
    queue queue = {};
    queue.device_index = count > 1 ? strtoul(arguments[1], nullptr, 10) : 0;
    auto call = [&](cudaError_t status) { queue_check(&queue, status, "the test of fragments"); };
    call(cudaSetDevice(static_cast<int>(queue.device_index)));
    call(kernels_architecture(&queue.architecture));
    call(cudaStreamCreateWithFlags(&queue.stream, cudaStreamNonBlocking));

    Memory host = {};
    for (uint16_t i = 0; i < 256; i++)
        host.matrices[i / 64][i / 8 % 8][i % 8] = i;
    void *device;
    call(cudaMalloc(&device, sizeof host));
    call(cudaMemcpyAsync(device, &host, sizeof host, cudaMemcpyHostToDevice, queue.stream));
    launch(&queue, "the test of fragments", exercise, 1, WARP, sizeof host.matrices,
           static_cast<Memory *>(device));
    call(cudaMemcpyAsync(&host, device, sizeof host, cudaMemcpyDeviceToHost, queue.stream));
    call(cudaStreamSynchronize(queue.stream));
    call(cudaFree(device));
    call(cudaStreamDestroy(queue.stream));
    return check(host.results) ? EXIT_SUCCESS : EXIT_FAILURE;
}
