#include "gateway/cli/crew.h"

#include "common/hub.h"
#include "common/machine.h"
#include "gateway/cli/process.h"

static bool is_automatic(const struct settings *settings)
{
    return strcmp(settings->devices, "auto") == 0;
}

/* Only a worker can tell how much memory the cards have, and how much of it the model needs. */
static bool ask_for_devices(struct string_list *devices, struct settings *settings,
                            const char *worker_program, struct error *error)
{
    struct arena *arena = &settings->arena;
    struct string_list command = {0};
    struct buffer output = {0};
    bool listed =
        string_list_append(&command, worker_program, arena, error) &&
        string_list_append(&command, "--list-devices", arena, error) &&
        settings_write_arguments(&settings->workers[0], PROGRAM_WORKER, &command, arena, error) &&
        process_capture(&command, &output, error) &&
        string_list_split(devices, buffer_text(&output).bytes, "\n", arena, error);
    buffer_free(&output);
    return listed;
}

static bool find_devices(struct string_list *devices, struct settings *settings,
                         const char *worker_program, struct error *error)
{
    bool found = is_automatic(settings)
                     ? ask_for_devices(devices, settings, worker_program, error)
                     : string_list_split(devices, settings->devices, ", ", &settings->arena, error);
    if (found && devices->count == 0)
        found = error_input(error, "no device is named");
    for (size_t i = 0; found && i < devices->count; i++)
        found = settings_check_device(devices->items[i], error);
    return found || error_context(error, "--devices %s", settings->devices);
}

/* NULL when memory ran out. */
static const char *name_worker(const struct string_list *devices, size_t index, struct arena *arena)
{
    const char *name = settings_device_name(devices->items[index], arena);
    size_t earlier_twins = 0;
    for (size_t i = 0; i < index; i++)
        earlier_twins += strcmp(devices->items[i], devices->items[index]) == 0;
    return name && earlier_twins > 0 ? arena_format(arena, "%s.%zu", name, earlier_twins + 1)
                                     : name;
}

static bool repeat_pattern(struct crew *crew, struct settings *settings,
                           const struct string_list *devices, struct error *error)
{
    crew->workers = arena_alloc(&settings->arena, devices->count, sizeof *crew->workers);
    if (!crew->workers)
        return error_no_memory(error);
    for (crew->count = 0; crew->count < devices->count; crew->count++) {
        struct settings *worker = &crew->workers[crew->count];
        *worker = settings->workers[0];
        worker->device = devices->items[crew->count];
        worker->name = name_worker(devices, crew->count, &settings->arena);
        if (!worker->name)
            return error_no_memory(error);
    }
    return true;
}

/* Workers that name one model get the same files, even if a new revision appears meanwhile. */
static bool fetch_models(struct settings *workers, size_t count, struct error *error)
{
    for (size_t i = 0; i < count; i++) {
        const char *named = workers[i].model;
        bool wants_tower = hub_wants_tower(&workers[i]);
        const char *path = hub_resolve(named, &workers[i], error);
        if (!path)
            return false;
        workers[i].model = path;
        for (struct settings *later = workers + i + 1; later < workers + count; later++) {
            if (strcmp(later->model, named) != 0 || (hub_wants_tower(later) && !wants_tower))
                continue;
            later->model = path;
            later->mmproj = hub_wants_tower(later) ? workers[i].mmproj : later->mmproj;
        }
    }
    return true;
}

static bool is_on_cpu(const struct settings *worker)
{
    return strstr(worker->device, "cpu") ||
           (worker->cpu_experts && strcmp(worker->cpu_experts, "0") != 0);
}

/* Left to itself, each CPU worker would size itself for the whole machine. */
static void share_host(struct crew *crew)
{
    size_t sharers = 0;
    for (size_t i = 0; i < crew->count; i++)
        sharers += is_on_cpu(&crew->workers[i]);
    size_t cores = machine_cores();
    size_t rank = 0;
    for (size_t i = 0; sharers > 1 && i < crew->count; i++) {
        struct settings *worker = &crew->workers[i];
        if (!is_on_cpu(worker))
            continue;
        if (worker->threads == 0)
            worker->threads = (uint32_t)MAX(cores / sharers + (rank < cores % sharers), 1);
        worker->host_workers = MAX(worker->host_workers, (uint32_t)sharers);
        rank++;
    }
}

bool crew_plan(struct crew *crew, struct settings *settings, const char *worker_program,
               struct error *error)
{
    bool has_sections = settings->workers[0].name != NULL;
    if (has_sections && !is_automatic(settings))
        return error_input(error, "both --devices and the config file's [worker NAME] sections say "
                                  "which workers to run; keep one of them");
    bool chooses = !has_sections && is_automatic(settings);
    if (chooses && settings->workers[0].layer_split)
        return error_input(error, "--layer-split needs --devices, such as cuda:0+cuda:1");

    /* A mistyped device is named before a long download, but choosing needs the model. */
    struct string_list devices = {0};
    if ((!has_sections && !chooses && !find_devices(&devices, settings, worker_program, error)) ||
        !fetch_models(settings->workers, settings->worker_count, error) ||
        (chooses && !find_devices(&devices, settings, worker_program, error)))
        return false;
    if (has_sections)
        *crew = (struct crew){settings->workers, settings->worker_count};
    else if (!repeat_pattern(crew, settings, &devices, error))
        return false;
    share_host(crew);
    for (size_t i = 0; chooses && i < crew->count; i++)
        crew->workers[i].cpu_experts = crew->workers[i].cpu_experts ?: "auto";
    return true;
}
