/* The protocol's codec: what it keeps, what it skips and what it refuses. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "proto/message.h"

#define FRAME(literal) ((struct text){literal, sizeof(literal) - 1})

static struct arena arena;
static struct error error;

static struct buffer encode_request(void)
{
    static const uint32_t prompt[] = {1, 2, 70000};
    static const struct steering_scale steering = {{"a\0b", 3}, -0.5F};
    struct message message = {
        .kind = MESSAGE_REQUEST,
        .epoch = UINT64_MAX,
        .request = {.prompt = prompt,
                    .prompt_count = COUNT_OF(prompt),
                    .sampling = {.top_p = 0.1F},
                    .steering = &steering,
                    .steering_count = 1,
                    .salt = {"", 0},
                    .logprobs = true},
    };
    struct buffer frame = {0};
    assert_true(message_encode(&message, &frame, &error));
    return frame;
}

static void a_request_comes_back_whole(UNUSED void **state)
{
    struct buffer frame = encode_request();
    struct message message;
    assert_true(message_decode(&message, buffer_text(&frame), &arena, &error));
    buffer_free(&frame);

    const struct request *request = &message.request;
    assert_int_equal(message.kind, MESSAGE_REQUEST);
    assert_int_equal(message.version, PROTOCOL_VERSION);
    assert_true(message.epoch == UINT64_MAX);
    assert_int_equal(request->prompt_count, 3);
    assert_int_equal(request->prompt[2], 70000);
    assert_true(request->sampling.top_p == 0.1F && request->steering[0].scale == -0.5F);
    assert_true(text_equals(request->steering[0].name, FRAME("a\0b")));
    assert_true(request->logprobs && !request->skip_cache);
    assert_non_null(request->salt.bytes);
}

static void unknown_keys_and_kinds_are_skipped(UNUSED void **state)
{
    struct message message;
    /* {"new": [{"x": ext 1}, -1, 1.0], "kind": 4, "cancel_id": 7, "epoch": nil} */
    assert_true(message_decode(&message,
                               FRAME("\x84\xa3new\x93\x81\xa1x\xc7\x01\x05\x00\xff\xca\x3f\x80\0\0"
                                     "\xa4kind\x04\xa9"
                                     "cancel_id\x07\xa5"
                                     "epoch\xc0"),
                               &arena, &error));
    assert_int_equal(message.kind, MESSAGE_CANCEL);
    assert_int_equal(message.cancel_id, 7);

    assert_true(message_decode(&message, FRAME("\x81\xa4kind\x63"), &arena, &error));
    assert_int_equal(message.kind, MESSAGE_UNKNOWN);
}

static void assert_refused(struct text frame, const char *cause)
{
    struct message message;
    assert_false(message_decode(&message, frame, &arena, &error));
    assert_non_null(strstr(error.message, cause));
}

static void malformed_frames_are_refused(UNUSED void **state)
{
    struct buffer frame = encode_request();
    for (size_t length = 0; length < frame.length; length++)
        assert_refused((struct text){frame.bytes, length}, "whole");
    buffer_append(&frame, "", 1);
    assert_refused(buffer_text(&frame), "whole");
    buffer_free(&frame);

    assert_refused(FRAME("\xdd\x10\0\0\0"), "whole"); /* claims 2^28 items */
    assert_refused(FRAME("\x90"), "`message`");
    assert_refused(FRAME("\x81\xa4kind\xa1x"), "`kind`");
    assert_refused(FRAME("\x81\xa4kind\xcf\0\0\0\x01\0\0\0\0"), "`kind`");
    assert_refused(FRAME("\x81\xa7request\x81\xa6prompt\xc4\x03xyz"), "`prompt`");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_comes_back_whole),
        cmocka_unit_test(unknown_keys_and_kinds_are_skipped),
        cmocka_unit_test(malformed_frames_are_refused),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&arena);
    return failures;
}
