#include "common/hub_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <openssl/evp.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "common/paths.h"

bool hub_cache_open(struct hub_cache *cache, const char *root, const char *repository,
                    struct arena *arena, struct error *error)
{
    int owner_length = (int)strcspn(repository, "/");
    const char *name = repository + owner_length + 1;
    *cache = (struct hub_cache){
        .directory =
            arena_format(arena, "%s/models--%.*s--%s", root, owner_length, repository, name),
        .lock_directory =
            arena_format(arena, "%s/.locks/models--%.*s--%s", root, owner_length, repository, name),
        .arena = arena,
    };
    return (cache->directory && cache->lock_directory) || error_no_memory(error);
}

const char *hub_cache_path(const struct hub_cache *cache, const char *commit, const char *path)
{
    return arena_format(cache->arena, "%s/snapshots/%s%s%s", cache->directory, commit,
                        *path ? "/" : "", path);
}

static bool failed_on(const char *action, const char *path, struct error *error)
{
    return error_input(error, "cannot %s %s: %s", action, path, strerror(errno));
}

/* Reading */

/* NULL if there is none. */
static const char *read_main(const struct hub_cache *cache)
{
    const char *path = arena_format(cache->arena, "%s/refs/main", cache->directory);
    struct buffer text = {0};
    struct error ignored;
    const char *commit = NULL;
    if (path && file_read_text(&text, path, &ignored))
        commit = arena_copy(cache->arena, text.bytes, strcspn(text.bytes, " \n"));
    buffer_free(&text);
    return hub_is_hex(commit, HUB_SHA1_DIGITS) ? commit : NULL;
}

/* Appends each name in the directory that is not hidden. A missing directory has none. */
static bool list_names(const struct hub_cache *cache, const char *path, struct string_list *names,
                       struct error *error)
{
    if (!path)
        return error_no_memory(error);
    DIR *directory = opendir(path);
    if (!directory)
        return errno == ENOENT || failed_on("read", path, error);

    bool listed = true;
    for (const struct dirent *entry; listed && (entry = readdir(directory));) {
        if (entry->d_name[0] != '.' && !string_list_contains(names, entry->d_name))
            listed = string_list_append(names, arena_format(cache->arena, "%s", entry->d_name),
                                        cache->arena, error);
    }
    closedir(directory);
    return listed;
}

bool hub_cache_commits(const struct hub_cache *cache, struct string_list *commits,
                       struct error *error)
{
    const char *main_commit = read_main(cache);
    if (main_commit && !string_list_append(commits, main_commit, cache->arena, error))
        return false;
    return list_names(cache, arena_format(cache->arena, "%s/snapshots", cache->directory), commits,
                      error);
}

static bool list_folder(const struct hub_cache *cache, struct hub_listing *listing,
                        const char *folder, struct error *error)
{
    struct string_list names = {0};
    if (!list_names(cache, hub_cache_path(cache, listing->commit, folder), &names, error))
        return false;

    for (size_t i = 0; i < names.count; i++) {
        const char *path =
            arena_format(cache->arena, "%s%s%s", folder, *folder ? "/" : "", names.items[i]);
        const char *local = path ? hub_cache_path(cache, listing->commit, path) : NULL;
        if (!local || !ARRAY_RESERVE(listing->files, listing->capacity, listing->count + 1))
            return error_no_memory(error);

        struct stat status;
        if (lstat(local, &status) == 0 && S_ISDIR(status.st_mode)) {
            if (!list_folder(cache, listing, path, error))
                return false;
        } else if (file_exists(local)) {
            listing->files[listing->count++] = (struct hub_file){.path = path};
        }
    }
    return true;
}

bool hub_cache_list(const struct hub_cache *cache, struct hub_listing *listing, struct error *error)
{
    return list_folder(cache, listing, "", error);
}

/* Writing */

static bool has_size(const char *path, size_t bytes)
{
    struct stat status;
    return stat(path, &status) == 0 && (size_t)status.st_size == bytes;
}

static bool make_parent(const struct hub_cache *cache, const char *path, struct error *error)
{
    char *copy = arena_format(cache->arena, "%s", path);
    return copy ? paths_make_directory(dirname(copy), error) : error_no_memory(error);
}

/* libsodium has no SHA-1, so this alone takes libcrypto. */
static bool digest_matches(int fd, const struct hub_file *file)
{
    /* git hashes a header, with its NUL, before the content. */
    bool by_git = strlen(file->digest) == HUB_SHA1_DIGITS;
    char chunk[64 * KIB];
    ssize_t length = by_git ? snprintf(chunk, sizeof chunk, "blob %zu", file->bytes) + 1 : 0;

    EVP_MD_CTX *context = EVP_MD_CTX_new();
    bool hashed = context && EVP_DigestInit_ex(context, by_git ? EVP_sha1() : EVP_sha256(), NULL) &&
                  EVP_DigestUpdate(context, chunk, (size_t)length);
    for (off_t at = 0; hashed && (length = pread(fd, chunk, sizeof chunk, at)) > 0; at += length)
        hashed = EVP_DigestUpdate(context, chunk, (size_t)length);

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned digest_bytes;
    char hex[2 * sizeof digest + 1];
    hashed = hashed && EVP_DigestFinal_ex(context, digest, &digest_bytes);
    EVP_MD_CTX_free(context);
    return hashed &&
           strcmp(sodium_bin2hex(hex, sizeof hex, digest, digest_bytes), file->digest) == 0;
}

static bool download_verified(struct hub_client *client, const char *commit,
                              const struct hub_file *file, int fd, struct error *error)
{
    bool resumed = lseek(fd, 0, SEEK_END) > 0;
    if (!hub_client_download(client, commit, file, fd, error))
        return false;
    if (digest_matches(fd, file))
        return true;

    /* What an earlier run left may be the damaged part. */
    if (ftruncate(fd, 0) == 0 && resumed)
        return download_verified(client, commit, file, fd, error);
    return error_system(error, "the download does not match its digest, and was discarded");
}

static bool write_blob(const struct hub_cache *cache, struct hub_client *client, const char *commit,
                       const struct hub_file *file, const char *blob, struct error *error)
{
    const char *partial = arena_format(cache->arena, "%s.incomplete", blob);
    if (!partial)
        return error_no_memory(error);
    int fd = open(partial, O_RDWR | O_CREAT | O_CLOEXEC, DEFFILEMODE);
    if (fd < 0)
        return failed_on("write", partial, error);

    bool written = download_verified(client, commit, file, fd, error);
    if (written && (fsync(fd) != 0 || rename(partial, blob) != 0))
        written = failed_on("write", blob, error);
    close(fd);
    return written;
}

static bool link_blob(const struct hub_cache *cache, const struct hub_file *file, const char *link,
                      struct error *error)
{
    const char *target = arena_format(cache->arena, "../../blobs/%s", file->digest);
    for (const char *at = file->path; target && (at = strchr(at, '/')); at++)
        target = arena_format(cache->arena, "../%s", target);
    if (!target)
        return error_no_memory(error);
    if (has_size(link, file->bytes))
        return true;
    unlink(link);
    return symlink(target, link) == 0 || failed_on("make the link", link, error);
}

/* Returns a descriptor that holds the lock, or -1. */
static int lock_blob(const char *path, const struct hub_file *file, struct error *error)
{
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, DEFFILEMODE);
    if (fd < 0) {
        failed_on("write", path, error);
    } else if (flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        /* Where a file system has no locks, the digest still keeps a clash out of the cache. */
        log_info("waiting for another program that is downloading %s", file->path);
        flock(fd, LOCK_EX);
    }
    return fd;
}

bool hub_cache_fetch(const struct hub_cache *cache, struct hub_client *client, const char *commit,
                     const struct hub_file *file, struct error *error)
{
    const char *link = hub_cache_path(cache, commit, file->path);
    const char *blob = arena_format(cache->arena, "%s/blobs/%s", cache->directory, file->digest);
    const char *lock =
        arena_format(cache->arena, "%s/%s.lock", cache->lock_directory, file->digest);
    if (!link || !blob || !lock)
        return error_no_memory(error);
    if (has_size(link, file->bytes))
        return true;
    if (!hub_is_hex(file->digest, HUB_SHA1_DIGITS) && !hub_is_hex(file->digest, HUB_SHA256_DIGITS))
        return error_input(error, "the hub gives no digest for it; if the repository is gated, set "
                                  "HF_TOKEN to a token that may read it");
    if (!make_parent(cache, link, error) || !make_parent(cache, blob, error) ||
        !make_parent(cache, lock, error))
        return false;

    int lock_fd = lock_blob(lock, file, error);
    if (lock_fd < 0)
        return false;
    bool fetched =
        (has_size(blob, file->bytes) || write_blob(cache, client, commit, file, blob, error)) &&
        link_blob(cache, file, link, error);
    close(lock_fd);
    return fetched;
}

static bool write_main(const struct hub_cache *cache, const char *commit, struct error *error)
{
    const char *path = arena_format(cache->arena, "%s/refs/main", cache->directory);
    /* Outside refs/, where every file counts as a branch. */
    const char *draft = arena_format(cache->arena, "%s/.main.%d", cache->directory, (int)getpid());
    if (!path || !draft)
        return error_no_memory(error);
    if (!make_parent(cache, path, error))
        return false;

    FILE *file = fopen(draft, "we");
    if (!file)
        return failed_on("write", path, error);
    fputs(commit, file);
    bool written =
        (fclose(file) == 0 && rename(draft, path) == 0) || failed_on("write", path, error);
    unlink(draft);
    return written;
}

void hub_cache_set_main(const struct hub_cache *cache, const char *commit)
{
    const char *known = read_main(cache);
    struct error error;
    if ((!known || strcmp(known, commit) != 0) && !write_main(cache, commit, &error))
        log_warning("%s", error.message);
}
