/* Finds a model's family, and has it describe the model. */
#include "worker/model/family.h"

static const struct family *const families[] = {
    &family_llama,      &family_qwen3, &family_qwen3_5,        &family_qwen3_5_moe,
    &family_qwen3_next, &family_lfm2,  &family_granite_hybrid,
};

static bool is_family(const struct family *family, const char *name, bool gguf)
{
    if (gguf)
        return strcmp(name, family->architecture) == 0;
    size_t length = strlen(family->model_type);
    return strncmp(name, family->model_type, length) == 0 &&
           (name[length] == '\0' || strcmp(name + length, "_text") == 0);
}

static const struct family *find_family(const struct model_files *files, struct error *error)
{
    bool gguf = files->layout == LAYOUT_GGUF;
    const char *key = gguf ? "general.architecture" : "model_type";
    const char *name = json_string_value(json_object_get(files->config, key));
    if (!name) {
        error_input(error, "the setting %s is missing", key);
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (is_family(families[i], name, gguf))
            return families[i];
    }

    struct buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++)
        buffer_format(&known, "%s%s", i > 0 ? ", " : "",
                      gguf ? families[i]->architecture : families[i]->model_type);
    error_input(error, "the architecture %s is not supported; these are: %s", name,
                buffer_text(&known).bytes);
    buffer_free(&known);
    return NULL;
}

static const char *find_trunk(const struct model_files *files)
{
    if (files->layout == LAYOUT_GGUF)
        return "";
    return model_files_tensor(files, "model.language_model.embed_tokens.weight")
               ? "model.language_model."
               : "model.";
}

static bool describe(struct model *model, const struct family *family,
                     const struct model_files *files, struct backend *backend, bool checking,
                     struct error *error)
{
    struct model_options options = model->options;
    model_free(model);
    model->backend = backend;
    model->options = options;
    model->family = family->model_type;
    struct loader loader = {
        .model = model,
        .files = files,
        .gguf = files->layout == LAYOUT_GGUF,
        .architecture = family->architecture,
        .trunk = find_trunk(files),
        .layer = NO_LAYER,
        .checking = checking,
        .error = error,
    };
    family->describe(&loader);
    arena_free(&loader.scratch);
    return !loader.failed;
}

static bool check_fit(const struct model *model, struct error *error)
{
    size_t free_bytes = model->backend->table->free_bytes(model->backend);
    if (model->weight_bytes <= free_bytes)
        return true;
    return error_input(error, "the weights take %zu MiB, which is %zu MiB more than is free",
                       divide_up(model->weight_bytes, MIB),
                       divide_up(model->weight_bytes - free_bytes, MIB));
}

bool model_load(struct model *model, const struct model_files *files, struct model_options options,
                struct backend *backend, struct error *error)
{
    *model = (struct model){.options = options};
    const struct family *family = find_family(files, error);
    return (family && describe(model, family, files, backend, true, error) &&
            check_fit(model, error) && describe(model, family, files, backend, false, error)) ||
           error_context(error, "%s", files->path);
}

void model_free(struct model *model)
{
    arena_free(&model->arena);
    *model = (struct model){0};
}
