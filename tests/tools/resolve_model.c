/* Takes a worker's options, and prints the local path of its --model, and then any --mmproj. */
#include <stdio.h>
#include <stdlib.h>

#include "common/hub.h"

int main(int count, char **arguments)
{
    struct settings settings;
    struct error error;
    const char *path = NULL;
    if (settings_parse(&settings, PROGRAM_WORKER, count - 1, arguments + 1, &error))
        path = hub_resolve(settings.model, &settings, &error);
    if (path)
        puts(path);
    if (path && settings.mmproj)
        puts(settings.mmproj);
    settings_free(&settings);
    return path ? EXIT_SUCCESS : error_report(&error);
}
