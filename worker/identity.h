/* A model's identity: a digest of all that decides what state a token leaves, but the arithmetic.
 * It opens every key, so what is parked under one is never found under another. */
#pragma once

#include "proto/key.h"
#include "worker/model/model.h"

/* The digests of large files are remembered under `cache_dir`, if that can be written. */
bool identity_find(struct key *identity, const struct model_files *files, const struct model *model,
                   const char *cache_dir, struct error *error);

/* One file's part in it. */
struct key identity_of_file(const struct mapping *file, const char *cache_dir);
