/* The wire form of each message. Members' names are the keys, so none may be renamed. */
#include "proto/message.h"

#include "proto/codec.h"

static const struct field sampling_fields[] = {
    SCALAR(sampling, repetition_penalty),
    SCALAR(sampling, presence_penalty),
    SCALAR(sampling, frequency_penalty),
    SCALAR(sampling, temperature),
    SCALAR(sampling, top_k),
    SCALAR(sampling, top_p),
    SCALAR(sampling, min_p),
    {0},
};

static const struct field vocabulary_fields[] = {
    PACKED(vocabulary, kinds, token_count),
    PACKED(vocabulary, ends, end_count),
    SCALAR(vocabulary, bytes),
    PACKED(vocabulary, merges, merge_count),
    LIST(vocabulary, splits, split_count, NULL),
    SCALAR(vocabulary, nfc),
    SCALAR(vocabulary, whole_words),
    SCALAR(vocabulary, bos_token),
    SCALAR(vocabulary, eos_token),
    SCALAR(vocabulary, add_bos),
    {0},
};

static const struct field card_fields[] = {
    RECORD(model_card, vocabulary, vocabulary_fields),
    SCALAR(model_card, chat_template),
    RECORD(model_card, defaults, sampling_fields),
    PACKED(model_card, stop_tokens, stop_token_count),
    {0},
};

static const struct field steering_fields[] = {
    SCALAR(steering_scale, name),
    SCALAR(steering_scale, scale),
    {0},
};

static const struct field vision_fields[] = {
    SCALAR(vision, token),      SCALAR(vision, cell_pixels), SCALAR(vision, min_pixels),
    SCALAR(vision, max_pixels), SCALAR(vision, identity),    {0},
};

static const struct field image_fields[] = {
    SCALAR(image_span, position), SCALAR(image_span, rows), SCALAR(image_span, columns),
    SCALAR(image_span, digest),   SCALAR(image_span, file), {0},
};

static const struct field welcome_fields[] = {
    SCALAR(welcome, worker_name),
    SCALAR(welcome, worker_version),
    SCALAR(welcome, device),
    SCALAR(welcome, model_name),
    SCALAR(welcome, max_context_tokens),
    SCALAR(welcome, parallel),
    RECORD(welcome, card, card_fields),
    LIST(welcome, steering, steering_count, steering_fields),
    SCALAR(welcome, process_id),
    SCALAR(welcome, identity),
    SCALAR(welcome, resumes_anywhere),
    SCALAR(welcome, pool_path),
    SCALAR(welcome, disk_path),
    RECORD(welcome, vision, vision_fields),
    {0},
};

static const struct field lineage_fields[] = {
    SCALAR(lineage, digest),
    SCALAR(lineage, previous_digest),
    SCALAR(lineage, first_new_message),
    PACKED(lineage, message_starts, message_count),
    {0},
};

static const struct field grammar_fields[] = {
    PACKED(grammar, nodes, node_count),
    SCALAR(grammar, start),
    SCALAR(grammar, begun),
    {0},
};

static const struct field reasoning_fields[] = {
    SCALAR(reasoning_budget, tokens),
    SCALAR(reasoning_budget, opener),
    SCALAR(reasoning_budget, closer),
    PACKED(reasoning_budget, closing, closing_count),
    {0},
};

static const struct field request_fields[] = {
    SCALAR(request, id),
    SCALAR(request, purpose),
    PACKED(request, prompt, prompt_count),
    PACKED(request, boundaries, boundary_count),
    LIST(request, images, image_count, image_fields),
    PACKED(request, reply, reply_count),
    SCALAR(request, max_tokens),
    SCALAR(request, min_tokens),
    SCALAR(request, ignore_eos),
    SCALAR(request, seed),
    RECORD(request, sampling, sampling_fields),
    PACKED(request, biases, bias_count),
    SCALAR(request, logprobs),
    SCALAR(request, top_logprobs),
    RECORD(request, grammar, grammar_fields),
    RECORD(request, reasoning, reasoning_fields),
    LIST(request, steering, steering_count, steering_fields),
    RECORD(request, lineage, lineage_fields),
    SCALAR(request, salt),
    SCALAR(request, skip_cache),
    SCALAR(request, bookmark),
    SCALAR(request, report_progress),
    SCALAR(request, log_id),
    {0},
};

static const struct field cache_fields[] = {
    SCALAR(cache_report, reused_tokens), SCALAR(cache_report, read_tokens),
    SCALAR(cache_report, shared_tokens), SCALAR(cache_report, diverged),
    SCALAR(cache_report, tier),          SCALAR(cache_report, checkpoint),
    SCALAR(cache_report, exact),         {0},
};

static const struct field event_fields[] = {
    SCALAR(request_event, id),
    SCALAR(request_event, kind),
    RECORD(request_event, cache, cache_fields),
    SCALAR(request_event, token),
    SCALAR(request_event, logprob),
    PACKED(request_event, top, top_count),
    SCALAR(request_event, reason),
    SCALAR(request_event, position),
    SCALAR(request_event, failure),
    SCALAR(request_event, request_at_fault),
    {0},
};

static const struct field statistics_fields[] = {
    SCALAR(statistics, running_requests),
    SCALAR(statistics, waiting_requests),
    SCALAR(statistics, background_requests),
    SCALAR(statistics, checkpoints),
    SCALAR(statistics, cache_used_bytes),
    SCALAR(statistics, cache_pinned_bytes),
    SCALAR(statistics, cache_budget_bytes),
    SCALAR(statistics, unread_tokens),
    SCALAR(statistics, parking_checkpoints),
    SCALAR(statistics, pool_used_bytes),
    SCALAR(statistics, pool_budget_bytes),
    SCALAR(statistics, disk_used_bytes),
    SCALAR(statistics, disk_budget_bytes),
    SCALAR(statistics, reused_tokens),
    SCALAR(statistics, read_tokens),
    SCALAR(statistics, generated_tokens),
    SCALAR(statistics, drafted_tokens),
    SCALAR(statistics, accepted_draft_tokens),
    SCALAR(statistics, read_ahead_tokens),
    SCALAR(statistics, read_ahead_used_tokens),
    SCALAR(statistics, read_ahead_wasted_tokens),
    SCALAR(statistics, evictions),
    SCALAR(statistics, preemptions),
    SCALAR(statistics, encoded_images),
    SCALAR(statistics, pool_reused_tokens),
    SCALAR(statistics, disk_reused_tokens),
    SCALAR(statistics, pool_restores),
    SCALAR(statistics, disk_restores),
    SCALAR(statistics, pool_written_bytes),
    SCALAR(statistics, disk_written_bytes),
    SCALAR(statistics, damaged_entries),
    {0},
};

static const struct field events_fields[] = {
    LIST(events, items, count, event_fields),
    RECORD(events, statistics, statistics_fields),
    PACKED(events, holdings, holding_count),
    {0},
};

static const struct field order_fields[] = {
    SCALAR(order, id),
    SCALAR(order, action),
    SCALAR(order, tiers),
    SCALAR(order, conversation),
    {0},
};

static const struct field conversation_fields[] = {
    SCALAR(conversation, id),
    SCALAR(conversation, tier),
    SCALAR(conversation, model_name),
    SCALAR(conversation, tokens),
    SCALAR(conversation, checkpoints),
    SCALAR(conversation, bytes),
    SCALAR(conversation, used_ms),
    LIST(conversation, bookmarks, bookmark_count, NULL),
    {0},
};

static const struct field waypoint_fields[] = {
    SCALAR(waypoint, parent),
    SCALAR(waypoint, position),
    SCALAR(waypoint, checkpoint),
    SCALAR(waypoint, key),
    SCALAR(waypoint, conversation),
    SCALAR(waypoint, used_ms),
    {0},
};

static const struct field report_fields[] = {
    SCALAR(order_report, id),
    SCALAR(order_report, failure),
    LIST(order_report, conversations, conversation_count, conversation_fields),
    SCALAR(order_report, removed_checkpoints),
    SCALAR(order_report, checked_bytes),
    SCALAR(order_report, damaged_entries),
    LIST(order_report, waypoints, waypoint_count, waypoint_fields),
    SCALAR(order_report, partial),
    {0},
};

/* A message on the wire. Its bodies do not overlap, so a frame that names two cannot mix them. */
struct envelope {
    uint32_t version;
    uint32_t kind;
    uint64_t epoch;
    struct welcome welcome;
    struct request request;
    uint64_t cancel_id;
    struct events events;
    struct order order;
    struct order_report report;
};

static const struct field envelope_fields[] = {
    SCALAR(envelope, version),
    SCALAR(envelope, kind),
    SCALAR(envelope, epoch),
    RECORD(envelope, welcome, welcome_fields),
    RECORD(envelope, request, request_fields),
    SCALAR(envelope, cancel_id),
    RECORD(envelope, events, events_fields),
    RECORD(envelope, order, order_fields),
    RECORD(envelope, report, report_fields),
    {0},
};

bool message_encode(const struct message *message, struct buffer *frame, struct error *error)
{
    struct envelope envelope = {
        .version = PROTOCOL_VERSION, .kind = message->kind, .epoch = message->epoch};
    if (message->kind == MESSAGE_WELCOME || message->kind == MESSAGE_LOADING)
        envelope.welcome = message->welcome;
    else if (message->kind == MESSAGE_REQUEST)
        envelope.request = message->request;
    else if (message->kind == MESSAGE_CANCEL)
        envelope.cancel_id = message->cancel_id;
    else if (message->kind == MESSAGE_EVENTS)
        envelope.events = message->events;
    else if (message->kind == MESSAGE_ORDER)
        envelope.order = message->order;
    else if (message->kind == MESSAGE_REPORT)
        envelope.report = message->report;

    codec_write(frame, envelope_fields, &envelope);
    if (frame->failed)
        return error_no_memory(error);
    if (frame->length > MESSAGE_MAX_BYTES)
        return error_input(error, "a message of %zu bytes is over the limit of %d", frame->length,
                           MESSAGE_MAX_BYTES);
    return true;
}

bool message_decode(struct message *message, struct text frame, struct arena *arena,
                    struct error *error)
{
    struct envelope envelope = {0};
    if (!codec_read(&envelope, envelope_fields, frame, arena, error))
        return false;

    *message = (struct message){
        .kind = envelope.kind < MESSAGE_KIND_COUNT ? envelope.kind : MESSAGE_UNKNOWN,
        .version = envelope.version,
        .epoch = envelope.epoch,
    };
    if (message->kind == MESSAGE_WELCOME || message->kind == MESSAGE_LOADING)
        message->welcome = envelope.welcome;
    else if (message->kind == MESSAGE_REQUEST)
        message->request = envelope.request;
    else if (message->kind == MESSAGE_CANCEL)
        message->cancel_id = envelope.cancel_id;
    else if (message->kind == MESSAGE_EVENTS)
        message->events = envelope.events;
    else if (message->kind == MESSAGE_ORDER)
        message->order = envelope.order;
    else if (message->kind == MESSAGE_REPORT)
        message->report = envelope.report;
    return true;
}

const char *checkpoint_kind_name(uint32_t kind)
{
    static const char *const names[CHECKPOINT_KIND_COUNT] = {
        "none",    "root",     "turn", "prompt", "reply",  "rewind",
        "rolling", "periodic", "tail", "fork",   "cancel", "token",
    };
    return kind < COUNT_OF(names) ? names[kind] : "unknown";
}

const char *tier_name(uint32_t tier)
{
    static const char *const names[TIER_COUNT] = {"none", "device", "pool", "disk"};
    return tier < COUNT_OF(names) ? names[tier] : "unknown";
}
