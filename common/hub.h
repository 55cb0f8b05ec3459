/* Models by name from the Hugging Face hub, kept in the cache that its own tools use. */
#pragma once

#include "common/settings.h"

/* The local path of a model: `model` itself, or for hf:ORG/NAME[:QUANT] a folder or a GGUF file in
 * the cache. Blocks while it downloads what is missing. Call before any thread starts. The result
 * lives as long as the settings and `model`.
 *
 * If hub_wants_tower, a GGUF repository's own mmproj file becomes settings->mmproj. */
const char *hub_resolve(const char *model, struct settings *settings, struct error *error);

static inline bool hub_wants_tower(const struct settings *settings)
{
    return !settings->mmproj && !settings->no_images;
}
