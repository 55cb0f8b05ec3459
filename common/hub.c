/* Chooses the files that a model needs from a listing, which is the hub's or, offline, a cached
 * snapshot's. Weights are fetched last, so a snapshot that has them all is complete. */
#include "common/hub.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "common/file.h"
#include "common/hub_cache.h"
#include "common/log.h"
#include "common/model_files.h"

#define REPOSITORY "+([a-z0-9._-])/+([a-z0-9._-])?(:+([a-z0-9._/-]))"
#define HUB_PAGE "https://huggingface.co/"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX "model.safetensors.index.json"
#define FIRST_PART "-00001-of-"
#define PART_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

struct search {
    const char *repository;
    const char *quant; /* or NULL */
    bool wants_tower;
    const char *tower; /* the local path of the mmproj file, or NULL */
    struct arena *arena;
    struct hub_cache cache;
    struct hub_client *client; /* NULL offline */
    struct hub_listing listing;
};

static bool matches(const char *pattern, const char *string)
{
    return fnmatch(pattern, string, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool parse_name(struct search *search, const char *name, struct error *error)
{
    if (!matches(REPOSITORY, name) || strstr(name, ".."))
        return error_input(error, "not of the form hf:ORG/NAME or hf:ORG/NAME:QUANT");
    size_t length = strcspn(name, ":");
    search->quant = name[length] ? name + length + 1 : NULL;
    search->repository = arena_copy(search->arena, name, length);
    return search->repository || error_no_memory(error);
}

static const struct hub_file *find_file(const struct search *search, const char *path)
{
    for (size_t i = 0; i < search->listing.count; i++) {
        if (strcmp(search->listing.files[i].path, path) == 0)
            return &search->listing.files[i];
    }
    return NULL;
}

static bool require_file(const struct search *search, const char *path, struct error *error)
{
    const struct hub_file *file = find_file(search, path);
    if (!file)
        return error_input(error, "%s is missing", path);
    return !search->client ||
           hub_cache_fetch(&search->cache, search->client, search->listing.commit, file, error) ||
           error_context(error, "%s", path);
}

static const char *local_path(const struct search *search, const char *path, struct error *error)
{
    const char *local = hub_cache_path(&search->cache, search->listing.commit, path);
    if (!local)
        error_no_memory(error);
    return local;
}

/* Hugging Face folders */

static bool require_shards(const struct search *search, struct error *error)
{
    const char *path = local_path(search, WEIGHTS_INDEX, error);
    json_t *index = NULL;
    if (!path || !require_file(search, WEIGHTS_INDEX, error) ||
        !(index = file_read_json(path, error)))
        return false;

    struct string_list shards = {0};
    bool required = true;
    const char *tensor;
    json_t *value;
    json_object_foreach (json_object_get(index, "weight_map"), tensor, value) {
        const char *shard = json_string_value(value);
        if (required && shard && !string_list_contains(&shards, shard))
            required = string_list_append(&shards, shard, search->arena, error) &&
                       require_file(search, shard, error);
    }
    json_decref(index);
    return required;
}

static const char *choose_folder(const struct search *search, struct error *error)
{
    bool ranked = !find_file(search, "tokenizer.json") && find_file(search, "tiktoken.model");
    const char *const required[] = {"config.json", ranked ? "tiktoken.model" : "tokenizer.json"};
    static const char *const optional[] = {
        "generation_config.json",  "tokenizer_config.json",
        "special_tokens_map.json", "chat_template.jinja",
        "chat_template.json",      "additional_chat_templates/tool_use.jinja",
        "processor_config.json",   "preprocessor_config.json",
    };
    for (size_t i = 0; i < COUNT_OF(required); i++) {
        if (!require_file(search, required[i], error))
            return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(optional); i++) {
        if (find_file(search, optional[i]) && !require_file(search, optional[i], error))
            return NULL;
    }
    bool complete = find_file(search, WEIGHTS_INDEX) ? require_shards(search, error)
                                                     : require_file(search, WEIGHTS, error);
    return complete ? local_path(search, "", error) : NULL;
}

/* GGUF files */

static bool is_part(const char *path)
{
    return matches("*-" PART_DIGITS "-of-" PART_DIGITS ".gguf", path);
}

/* Lists the GGUF models that `quant` names, or all for NULL: each by its first or only file. */
static bool list_models(const struct search *search, const char *quant, struct string_list *models,
                        struct error *error)
{
    *models = (struct string_list){0};
    /* parse_name lets no wildcard into `quant`, which may also be a file's whole name. */
    const char *pattern =
        quant ? arena_format(search->arena, "?(*[-._/])%s?(" FIRST_PART PART_DIGITS ")?(.gguf)",
                             quant)
              : "*";
    if (!pattern)
        return error_no_memory(error);

    for (size_t i = 0; i < search->listing.count; i++) {
        const char *path = search->listing.files[i].path;
        bool is_model = matches("*.gguf", path) && !matches("*@(mmproj|imatrix.gguf)*", path) &&
                        (!is_part(path) || strstr(path, FIRST_PART));
        if (is_model && matches(pattern, path) &&
            !string_list_append(models, path, search->arena, error))
            return false;
    }
    return true;
}

static bool offer_models(const char *problem, const struct string_list *models, struct error *error)
{
    struct buffer names = {0};
    for (size_t i = 0; i < models->count; i++)
        buffer_format(&names, "%s%s", i > 0 ? ", " : "", models->items[i]);
    error_input(error, "%s; after the colon, give the quantisation or the name of one of: %s",
                problem, buffer_text(&names).bytes);
    buffer_free(&names);
    return false;
}

static bool find_model(const struct search *search, const char **path, struct error *error)
{
    struct string_list all;
    struct string_list named;
    if (!list_models(search, NULL, &all, error) ||
        !list_models(search, search->quant ? search->quant : "Q4_K_M", &named, error))
        return false;
    if (all.count == 0)
        return error_input(error, search->quant ? "the repository has no GGUF file"
                                                : "the repository has no " WEIGHTS
                                                  " and no GGUF file");
    if (named.count == 0 && search->quant)
        return offer_models("no file has that quantisation", &all, error);

    const struct string_list *candidates = named.count > 0 ? &named : &all;
    if (candidates->count > 1)
        return offer_models("several files fit", candidates, error);
    *path = candidates->items[0];
    return true;
}

static bool require_parts(const struct search *search, const char *first, struct error *error)
{
    int stem_length = (int)(strlen(first) - strlen(FIRST_PART "00002.gguf"));
    const char *ending = first + stem_length + strlen(FIRST_PART);
    long count = strtol(ending, NULL, 10);
    for (long part = 1; part <= count; part++) {
        const char *path =
            arena_format(search->arena, "%.*s-%05ld-of-%s", stem_length, first, part, ending);
        if (!path)
            return error_no_memory(error);
        if (!require_file(search, path, error))
            return false;
    }
    return true;
}

/* The first precision that any has. NULL if there is none, or if there are several models'. */
static const char *find_tower(const struct search *search)
{
    static const char *const best_first[] = {"*[-._]f16*", "*[-._]bf16*", "*[-._]f32*", "*"};
    const char *found = NULL;
    for (size_t p = 0; !found && p < COUNT_OF(best_first); p++) {
        for (size_t i = 0; i < search->listing.count; i++) {
            const char *path = search->listing.files[i].path;
            if (!matches("*mmproj*.gguf", path) || !matches(best_first[p], path))
                continue;
            if (found) {
                log_warning("%s has several mmproj files: for images, give one to --mmproj",
                            search->repository);
                return NULL;
            }
            found = path;
        }
    }
    return found;
}

static bool require_tower(struct search *search, struct error *error)
{
    const char *path = search->wants_tower ? find_tower(search) : NULL;
    search->tower = path ? local_path(search, path, error) : NULL;
    return !path || (search->tower && require_file(search, path, error));
}

static const char *choose_gguf(struct search *search, struct error *error)
{
    const char *path = NULL;
    if (!find_model(search, &path, error) || !require_tower(search, error))
        return NULL;
    bool complete =
        is_part(path) ? require_parts(search, path, error) : require_file(search, path, error);
    return complete ? local_path(search, path, error) : NULL;
}

/* Online and offline */

static const char *choose(struct search *search, struct error *error)
{
    search->tower = NULL;
    bool is_folder =
        !search->quant && (find_file(search, WEIGHTS) || find_file(search, WEIGHTS_INDEX));
    return is_folder ? choose_folder(search, error) : choose_gguf(search, error);
}

static const char *resolve_online(struct search *search, const struct hub_settings *settings,
                                  struct error *error)
{
    struct hub_client client = {
        .settings = settings, .repository = search->repository, .arena = search->arena};
    const char *path = NULL;
    search->client = &client;
    if (hub_client_open(&client, error) && hub_client_list(&client, &search->listing, error))
        path = choose(search, error);
    /* Only now, so that an update that breaks off leaves the branch at a whole snapshot. */
    if (path)
        hub_cache_set_main(&search->cache, search->listing.commit);
    search->client = NULL;
    hub_client_close(&client);
    return path;
}

/* Another download may have moved the branch on since this model's, so every snapshot is tried. */
static const char *resolve_offline(struct search *search, struct error *error)
{
    struct string_list commits = {0};
    if (!hub_cache_commits(&search->cache, &commits, error))
        return NULL;

    error_input(error, "%s is missing", search->cache.directory);
    for (size_t i = 0; i < commits.count; i++) {
        struct error later;
        struct error *problem = i == 0 ? error : &later;
        search->listing.commit = commits.items[i];
        search->listing.count = 0;
        const char *path = hub_cache_list(&search->cache, &search->listing, problem)
                               ? choose(search, problem)
                               : NULL;
        if (path)
            return path;
    }
    error_context(error, "offline mode is on (HF_HUB_OFFLINE), and the cache cannot serve it");
    return NULL;
}

static const char *resolve(struct search *search, const struct hub_settings *settings,
                           struct error *error)
{
    if (!hub_cache_open(&search->cache, settings->cache_dir, search->repository, search->arena,
                        error))
        return NULL;
    if (settings->offline)
        return resolve_offline(search, error);

    const char *path = resolve_online(search, settings, error);
    struct error ignored;
    if (!path && (path = resolve_offline(search, &ignored)))
        log_warning("using the cached copy of %s: %s", search->repository, error->message);
    return path;
}

/* Nobody asked for this file, so one of another kind must not keep the model from serving text. */
static bool is_usable_tower(const char *path)
{
    struct model_files files;
    struct error ignored;
    bool usable = model_files_open(&files, path, &ignored) && model_files_hold_tower(&files);
    model_files_close(&files);
    if (!usable)
        log_warning("images are off: %s is not a supported vision tower", path);
    return usable;
}

/* Other servers take a repository's bare name, and people paste its page's address. */
static bool check_path(const char *path, struct error *error)
{
    const char *name = path + (matches(HUB_PAGE "*", path) ? strlen(HUB_PAGE) : 0);
    if (!matches(REPOSITORY, name) || matches("@(.*|+([!:]).gguf)", name) || file_exists(path))
        return true;
    return error_input(error,
                       "cannot open %s; for the hub's model of that name, write " HUB_PREFIX "%s",
                       path, name);
}

const char *hub_resolve(const char *model, struct settings *settings, struct error *error)
{
    if (strncmp(model, HUB_PREFIX, strlen(HUB_PREFIX)) != 0)
        return check_path(model, error) ? model : NULL;

    struct search search = {.wants_tower = hub_wants_tower(settings), .arena = &settings->arena};
    const char *path = parse_name(&search, model + strlen(HUB_PREFIX), error)
                           ? resolve(&search, &settings->hub, error)
                           : NULL;
    free(search.listing.files);
    if (!path)
        error_context(error, "%s", model);
    else if (search.tower && is_usable_tower(search.tower))
        settings->mmproj = search.tower;
    return path;
}
