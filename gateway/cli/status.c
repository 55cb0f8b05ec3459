#include "gateway/cli/status.h"

#include <stdio.h>

#include "gateway/cli/client.h"
#include "gateway/cli/output.h"

static const struct column WORKER_COLUMNS[] = {
    {"WORKER", "name", output_string, ON_LEFT},
    {"STATE", "state", output_string, ON_LEFT},
    {"VERSION", "version", output_string, ON_LEFT},
    {"DEVICE", "device", output_string, ON_LEFT},
    {"RUNNING", "running_requests", output_number, ON_RIGHT},
    {"WAITING", "waiting_requests", output_number, ON_RIGHT},
    {"HIT RATE", "hit_rate", output_percent, ON_RIGHT},
    {"MODEL", "model", output_string, ON_LEFT},
};

static const struct column TIER_COLUMNS[] = {
    {"TIER", "name", output_string, ON_LEFT},
    {"USED", "used_bytes", output_bytes, ON_RIGHT},
    {"BUDGET", "budget_bytes", output_bytes, ON_RIGHT},
    {"REUSED TOKENS", "reused_tokens", output_number, ON_RIGHT},
    {"HIT RATE", "hit_rate", output_percent, ON_RIGHT},
};

static void print_uptime(long long seconds)
{
    long long minutes = seconds / 60;
    long long hours = minutes / 60;
    if (hours >= 24)
        printf("up %lldd %lldh\n", hours / 24, hours % 24);
    else if (hours > 0)
        printf("up %lldh %lldm\n", hours, minutes % 60);
    else
        printf("up %lldm %llds\n", minutes, seconds % 60);
}

static void print_totals(const json_t *status, const char *url)
{
    long long waiting = member_count(status, "waiting_requests");
    size_t index;
    const json_t *worker;
    json_array_foreach (json_object_get(status, "workers"), index, worker)
        waiting += member_count(worker, "waiting_requests");

    printf("Gateway   %s at %s, ", output_string(json_object_get(status, "version")).text, url);
    print_uptime(member_count(status, "uptime_s"));
    printf("Requests  %lld running, %lld waiting, %lld failed over\n",
           member_count(status, "running_requests"), waiting, member_count(status, "failovers"));
    printf("Tokens    %lld reused, %lld read, %lld generated\n",
           member_count(status, "reused_tokens"), member_count(status, "read_tokens"),
           member_count(status, "generated_tokens"));
    printf("Hit rate  %s\n\n", output_percent(json_object_get(status, "hit_rate")).text);
}

static bool print_tiers(json_t *tiers, struct error *error)
{
    json_t *rows = json_array();
    bool listed = rows != NULL;
    const char *name;
    json_t *tier;
    json_object_foreach (tiers, name, tier)
        listed = listed && json_object_set_new(tier, "name", json_string(name)) == 0 &&
                 json_array_append(rows, tier) == 0;
    if (listed && json_array_size(rows) > 0) {
        putchar('\n');
        output_table(TIER_COLUMNS, COUNT_OF(TIER_COLUMNS), rows);
    }
    json_decref(rows);
    return listed || error_no_memory(error);
}

static bool print_status(const json_t *status, const char *url, struct error *error)
{
    const json_t *workers = json_object_get(status, "workers");
    print_totals(status, url);
    if (json_array_size(workers) > 0)
        output_table(WORKER_COLUMNS, COUNT_OF(WORKER_COLUMNS), workers);
    else
        puts("There is no worker in the gateway's --runtime-dir.");
    return print_tiers(json_object_get(status, "tiers"), error);
}

bool status_run(struct settings *settings, struct error *error)
{
    json_t *status = client_ask(settings, "/admin/status", NULL, error);
    if (!status)
        return false;
    if (settings->json)
        output_json(status);
    bool printed = settings->json || print_status(status, settings->url, error);
    json_decref(status);
    return printed && output_flush(error);
}
