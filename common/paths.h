/* Making the directories that the programs keep files in. Errors name the path. */
#pragma once

#include "common/error.h"

/* Makes the directory and its parents, where they are missing. */
bool paths_make_directory(const char *path, struct error *error);
/* The same, for this user alone. One that exists is refused if a stranger owns it or if everyone
 * may write to it, since whoever can put a socket there is sent the prompts. */
bool paths_make_private_directory(const char *path, struct error *error);
