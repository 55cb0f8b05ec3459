#include "worker/plan/wish.h"

bool wish_open(struct wish *wish, const struct settings *settings, const char *path,
               struct error *error)
{
    *wish = (struct wish){.settings = settings};
    if (!model_files_open(&wish->files, path, error))
        return false;
    if (settings->no_images || !settings->mmproj)
        return true;
    return model_files_open(&wish->mmproj, settings->mmproj, error) ||
           error_context(error, "--mmproj");
}

void wish_close(struct wish *wish)
{
    model_files_close(&wish->mmproj);
    model_files_close(&wish->files);
}

struct model_options wish_options(const struct settings *settings)
{
    return (struct model_options){
        .kv_type = strcmp(settings->kv, "int8") == 0 ? KV_INT8 : KV_F16,
        .yarn_factor = settings->rope_scale,
        .quantise = settings->quantize != NULL,
        .without_mtp = settings->speculate == 0,
    };
}
