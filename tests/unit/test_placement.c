#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "gateway/route/placement.h"

static void a_trail_matches_whole_blocks_of_a_prefix(void **state UNUSED)
{
    static struct trail trail;
    uint32_t tokens[100] = {0};
    struct request request = {.prompt_count = 70, .prompt = tokens};
    assert_int_equal(trail_match(&trail, &request), 0);
    trail_add(&trail, &request);

    request.prompt_count = COUNT_OF(tokens);
    assert_int_equal(trail_match(&trail, &request), 4 * TRAIL_BLOCK_TOKENS);
    tokens[2 * TRAIL_BLOCK_TOKENS] = 1;
    assert_int_equal(trail_match(&trail, &request), 2 * TRAIL_BLOCK_TOKENS);

    request.skip_cache = true;
    assert_int_equal(trail_match(&trail, &request), 0);
    request.skip_cache = false;
    request.salt = text_of("tenant");
    assert_int_equal(trail_match(&trail, &request), 0);
}

static void a_conversation_moves_only_if_waiting_costs_more(void **state UNUSED)
{
    assert_true(placement_cost(2000, 0, 4) > placement_cost(20, 3, 4));
    assert_true(placement_cost(2000, 0, 4) < placement_cost(20, 4, 4));
    assert_true(placement_cost(50000, 0, 4) > placement_cost(20, 4, 4));
    assert_true(placement_cost(100, 0, 4) < placement_cost(20, 1, 4));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_trail_matches_whole_blocks_of_a_prefix),
        cmocka_unit_test(a_conversation_moves_only_if_waiting_costs_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
