#include "common/paths.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool make_directories(const char *path, mode_t mode, struct error *error)
{
    char prefix[PATH_MAX];
    for (size_t length = 1; length <= strlen(path); length++) {
        if (path[length] != '/' && path[length] != '\0')
            continue;
        if (length >= sizeof prefix)
            return error_input(error, "the path is too long: %s", path);
        snprintf(prefix, sizeof prefix, "%.*s", (int)length, path);
        if (mkdir(prefix, mode) != 0 && errno != EEXIST)
            return error_input(error, "cannot make the directory %s: %s", path, strerror(errno));
    }

    struct stat status;
    if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return error_input(error, "%s is not a directory", path);
    return true;
}

bool paths_make_directory(const char *path, struct error *error)
{
    return make_directories(path, ACCESSPERMS, error);
}

static bool is_trusted(const struct stat *status)
{
    return status->st_uid == geteuid() || status->st_uid == 0;
}

bool paths_make_private_directory(const char *path, struct error *error)
{
    if (!make_directories(path, S_IRWXU, error))
        return false;

    /* A stranger's symbolic link could be pointed elsewhere after the check. */
    struct stat name;
    struct stat target;
    if (lstat(path, &name) != 0 || stat(path, &target) != 0)
        return error_input(error, "cannot examine %s: %s", path, strerror(errno));
    if (!is_trusted(&name) || !is_trusted(&target))
        return error_input(error, "%s belongs to another user; choose another directory", path);
    if (target.st_mode & S_IWOTH)
        return error_input(error, "every user may write to %s; choose a private directory", path);
    return true;
}
