#include "gateway/api/routes.h"

#include "gateway/api/admin.h"
#include "gateway/api/admin_tree.h"
#include "gateway/api/anthropic/request.h"
#include "gateway/api/metrics.h"
#include "gateway/api/overview.h"
#include "gateway/api/responses/responses.h"
#include "gateway/api/status.h"
#include "gateway/api/tokens.h"
#include "gateway/ui/page.h"

#define GET .method = EVHTTP_REQ_GET
#define POST .method = EVHTTP_REQ_POST
#define DELETE .method = EVHTTP_REQ_DELETE

const struct route ROUTES[] = {
    {POST, "/v1/chat/completions", &OPENAI_CHAT},
    {POST, "/v1/completions", &OPENAI_TEXT},
    {POST, "/v1/messages", &ANTHROPIC_MESSAGES},
    {POST, "/v1/messages/count_tokens", &ANTHROPIC_MESSAGES, .function = anthropic_count_tokens},
    {POST, "/tokenize", &OPENAI_CHAT, .function = tokens_from_text},
    {POST, "/detokenize", &OPENAI_CHAT, .function = tokens_to_text},

    {POST, "/v1/responses", &OPENAI_RESPONSES},
    {POST, "/v1/responses/input_tokens", &OPENAI_RESPONSES, .function = responses_count_tokens},
    {GET, "/v1/responses/?*/input_items", &OPENAI_RESPONSES, .errand = responses_list_input},
    {GET, "/v1/responses/?*", &OPENAI_RESPONSES, .errand = responses_get},
    {DELETE, "/v1/responses/?*", &OPENAI_RESPONSES, .errand = responses_delete},

    {GET, "/v1/models", &OPENAI_CHAT, .handler = status_models},
    {GET, "/v1/models/?*", &OPENAI_CHAT, .handler = status_model},
    {GET, "/metrics", &OPENAI_CHAT, FOR_SCRAPERS, .handler = metrics_scrape},
    {GET, "/health", &OPENAI_CHAT, FOR_ANYONE, .handler = status_health},
    {GET, "/requests", &OPENAI_CHAT, .handler = journal_list},
    {GET, "/", &OPENAI_CHAT, FOR_ANYONE, .handler = page_serve},
    {GET, "/ui/?*", &OPENAI_CHAT, FOR_ANYONE, .handler = page_serve},

    {GET, "/admin/status", &OPENAI_CHAT, FOR_ADMINS, .handler = overview_status},
    {GET, "/admin/workers", &OPENAI_CHAT, FOR_ADMINS, .handler = overview_workers},
    {GET, "/admin/tree", &OPENAI_CHAT, FOR_ADMINS, .handler = admin_tree},
    {GET, "/admin/cache", &OPENAI_CHAT, FOR_ADMINS, .handler = admin_list},
    {POST, "/admin/cache/drop", &OPENAI_CHAT, FOR_ADMINS, .handler = admin_drop},
    {POST, "/admin/cache/verify", &OPENAI_CHAT, FOR_ADMINS, .handler = admin_verify},
    {POST, "/admin/cache/purge", &OPENAI_CHAT, FOR_ADMINS, .handler = admin_purge},
    {0},
};
