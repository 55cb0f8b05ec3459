/* The gateway, without the other commands of its program. */
#include <stdlib.h>

#include "gateway/gateway.h"

int main(int count, char **arguments)
{
    struct settings settings;
    struct error error;
    bool served = settings_parse(&settings, PROGRAM_GATEWAY, count - 1, arguments + 1, &error) &&
                  gateway_run(&settings, &error);
    settings_free(&settings);
    return served ? EXIT_SUCCESS : error_report(&error);
}
