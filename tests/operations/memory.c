/* Allocations and copies. */
#include "tests/operations/fixture.h"

/* Larger than any buffer that a backend passes them through, and no multiple of it. */
static void large_uploads_arrive_whole(UNUSED void **state)
{
    enum { WORDS = 5 * MIB + 3 };
    open_backend(NUMERICS_EXACT);
    uint64_t *words = host_array(WORDS, sizeof *words);
    for (size_t i = 0; i < WORDS; i++)
        words[i] = i;
    const uint64_t *device = to_device(words, WORDS * sizeof *words);
    memset(words, 0, WORDS * sizeof *words); /* the caller may reuse it at once */

    backend->table->download(backend, words, device, WORDS * sizeof *words);
    size_t right = 0;
    while (right < WORDS && words[right] == right)
        right++;
    assert_int_equal(right, WORDS);
}

static void calls_take_effect_in_order(UNUSED void **state)
{
    open_backend(NUMERICS_EXACT);
    char *first = to_device("abcdefg", 8);
    char *second = to_device("1234567", 8);
    assert_int_equal((uintptr_t)first % SEGMENT_ALIGNMENT, 0);
    assert_int_equal((uintptr_t)second % SEGMENT_ALIGNMENT, 0);

    backend->table->copy(backend, second + 1, first + 2, 3);
    backend->table->upload(backend, first + 3, "XY", 2);
    backend->table->clear(backend, second + 3, 2);
    backend->table->copy(backend, second, first, 0);
    assert_memory_equal(from_device(first, 8), "abcXYfg", 8);
    assert_memory_equal(from_device(second, 8), ((char[]){'1', 'c', 'd', 0, 0, '6', '7', 0}), 8);
}

int test_memory(void)
{
    const struct CMUnitTest tests[] = {
        TEST(large_uploads_arrive_whole),
        TEST(calls_take_effect_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
