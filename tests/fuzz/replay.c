/* Stands in for libFuzzer: gives the target each file of the folders, or each file, that is named.
 */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/fuzz/fuzz.h"

static size_t replayed;

static int replay(const char *path, UNUSED const struct stat *status, int kind,
                  UNUSED struct FTW *place)
{
    struct mapping file;
    struct error error;
    if (kind == FTW_D)
        return 0;
    fprintf(stderr, "%s\n", path);
    if (!file_map(&file, path, &error))
        return error_report(&error);

    /* ASan sees a read past the end of a copy. */
    uint8_t *bytes = malloc(file.length);
    CHECK(bytes);
    memcpy(bytes, file.bytes, file.length);
    LLVMFuzzerTestOneInput(bytes, file.length);
    free(bytes);
    file_unmap(&file);
    replayed++;
    return 0;
}

int main(int count, char **arguments)
{
    LLVMFuzzerInitialize(&count, &arguments);
    for (int i = 1; i < count; i++)
        CHECK(nftw(arguments[i], replay, 4, 0) == 0);
    CHECK(replayed > 0);
    return EXIT_SUCCESS;
}
