/* One repository in the Hugging Face cache, laid out and locked as huggingface_hub does it:
 *
 *     models--ORG--NAME/blobs/DIGEST            only ever appears whole and verified
 *     models--ORG--NAME/blobs/DIGEST.incomplete a download to resume
 *     models--ORG--NAME/snapshots/COMMIT/PATH   a relative link to a blob
 *     models--ORG--NAME/refs/main               the commit that the branch was last seen at
 *     .locks/models--ORG--NAME/DIGEST.lock      held with flock by whoever writes that blob
 */
#pragma once

#include "common/hub_client.h"

struct hub_cache {
    const char *directory;
    const char *lock_directory;
    struct arena *arena; /* holds every string that is returned */
};

/* Touches no file, so that a cache that is complete may be read-only. */
bool hub_cache_open(struct hub_cache *cache, const char *root, const char *repository,
                    struct arena *arena, struct error *error);

/* `path` may be empty, for the snapshot itself. NULL when memory ran out. */
const char *hub_cache_path(const struct hub_cache *cache, const char *commit, const char *path);
/* The commit of each snapshot, the main branch's first. */
bool hub_cache_commits(const struct hub_cache *cache, struct string_list *commits,
                       struct error *error);
/* Lists the paths that the snapshot of listing->commit has, with no sizes or digests. */
bool hub_cache_list(const struct hub_cache *cache, struct hub_listing *listing,
                    struct error *error);

/* Puts the file into the commit's snapshot, and downloads what the cache lacks of it. */
bool hub_cache_fetch(const struct hub_cache *cache, struct hub_client *client, const char *commit,
                     const struct hub_file *file, struct error *error);
/* Records the main branch's commit. A failure is only logged. */
void hub_cache_set_main(const struct hub_cache *cache, const char *commit);
