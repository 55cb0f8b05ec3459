/* Each function here is also listed in meson.build. A call into a library counts as one, since what
 * the library does when it lacks memory is not ours to mend. But jansson's values are made by so
 * many functions that its allocator is replaced. To see which call fails, break at `strike`. */
#include "tests/faults/faults.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <sqlite3.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "common/log.h"

_Thread_local bool faults_spared;

static struct fault_plan own_plan;
static struct fault_plan *plan = &own_plan;

void faults_arm(enum fault_kind kind, int32_t nth, bool lasting)
{
    plan->countdown = nth;
    plan->lasting = lasting;
    plan->kind = kind;
}

bool faults_disarm(void)
{
    plan->kind = FAULT_NONE;
    return plan->countdown <= 0;
}

__attribute__((noinline)) static bool strike(int cause)
{
    errno = cause;
    return true;
}

static bool fails(enum fault_kind kind)
{
    if (faults_spared || plan->kind != (int32_t)kind)
        return false;
    int32_t left = --plan->countdown;
    return (left == 0 || (left < 0 && plan->lasting)) && strike(kind == FAULT_IO ? EIO : ENOMEM);
}

#define REDIRECT(type, name, parameters)                                                           \
    type real_##name parameters __asm__("__real_" #name);                                          \
    type wrap_##name parameters __asm__("__wrap_" #name);                                          \
    type wrap_##name parameters

#define WRAP(kind, failure, type, name, parameters, arguments)                                     \
    REDIRECT(type, name, parameters)                                                               \
    {                                                                                              \
        return fails(kind) ? (failure) : real_##name arguments;                                    \
    }
#define MEMORY(...) WRAP(FAULT_MEMORY, __VA_ARGS__)
#define IO(...) WRAP(FAULT_IO, __VA_ARGS__)

/* clang-format off */
MEMORY(NULL, void *, malloc, (size_t a), (a))
MEMORY(NULL, void *, calloc, (size_t a, size_t b), (a, b))
MEMORY(NULL, void *, aligned_alloc, (size_t a, size_t b), (a, b))
MEMORY(NULL, void *, realloc, (void *a, size_t b), (a, b))
MEMORY(NULL, void *, reallocarray, (void *a, size_t b, size_t c), (a, b, c))
MEMORY(-2, int, msgpack_unpack_next, (void *a, const char *b, size_t c, size_t *d), (a, b, c, d))
MEMORY(NULL, void *, evbuffer_new, (void), ())
MEMORY(-1, int, evbuffer_add, (void *a, const void *b, size_t c), (a, b, c))
MEMORY(NULL, void *, evbuffer_add_cb, (void *a, void *b, void *c), (a, b, c))
MEMORY(NULL, void *, evbuffer_pullup, (void *a, ssize_t b), (a, b))
MEMORY(NULL, void *, event_new, (void *a, int b, short c, void *d, void *e), (a, b, c, d, e))
MEMORY(NULL, void *, exif_data_new_from_data, (const void *a, unsigned b), (a, b))
MEMORY(NULL, void *, pcre2_match_data_create_8, (uint32_t a, void *b), (a, b))
MEMORY(NULL, void *, pcre2_match_context_create_8, (void *a), (a))
MEMORY(PCRE2_ERROR_NOMEMORY, int, pcre2_match_8,
       (void *a, void *b, size_t c, size_t d, uint32_t e, void *f, void *g), (a, b, c, d, e, f, g))

IO(-1, ssize_t, pread64, (int a, void *b, size_t c, off_t d), (a, b, c, d))
IO(-1, ssize_t, pwrite64, (int a, const void *b, size_t c, off_t d), (a, b, c, d))
IO(-1, int, rename, (const char *a, const char *b), (a, b))
IO(-1, int, unlink, (const char *a), (a))
IO(-1, int, mkdir, (const char *a, mode_t b), (a, b))
IO(-1, int, access, (const char *a, int b), (a, b))
IO(-1, int, stat64, (const char *a, void *b), (a, b))
IO(-1, int, lstat64, (const char *a, void *b), (a, b))
IO(-1, int, fstat64, (int a, void *b), (a, b))
IO(-1, int, fstatat64, (int a, const char *b, void *c, int d), (a, b, c, d))
IO(-1, int, statvfs64, (const char *a, void *b), (a, b))
IO(-1, int, utimensat, (int a, const char *b, const void *c, int d), (a, b, c, d))
IO(NULL, DIR *, opendir, (const char *a), (a))
IO(NULL, void *, readdir64, (DIR *a), (a))
IO(SQLITE_IOERR, int, sqlite3_prepare_v2, (void *a, const char *b, int c, void *d, void *e),
   (a, b, c, d, e))
/* clang-format on */

/* jansson's parser and printer go on past some allocations that fail, and lose bytes. */
#define MEMORY_AS_ONE(on_failure, type, name, parameters, arguments)                               \
    REDIRECT(type, name, parameters)                                                               \
    {                                                                                              \
        if (fails(FAULT_MEMORY))                                                                   \
            return on_failure;                                                                     \
        faults_spared = true;                                                                      \
        type result = real_##name arguments;                                                       \
        faults_spared = false;                                                                     \
        return result;                                                                             \
    }

/* It gives no cause when it lacks memory for a value. */
static json_t *fail_to_parse(json_error_t *problem)
{
    if (problem)
        *problem = (json_error_t){.line = -1, .column = -1};
    return NULL;
}

/* clang-format off */
MEMORY_AS_ONE(fail_to_parse(d), json_t *, json_loadb,
              (const char *a, size_t b, size_t c, json_error_t *d), (a, b, c, d))
MEMORY_AS_ONE(fail_to_parse(c), json_t *, json_loads,
              (const char *a, size_t b, json_error_t *c), (a, b, c))
MEMORY_AS_ONE(NULL, char *, json_dumps, (const json_t *a, size_t b), (a, b))
/* clang-format on */

/* No test here outlives its host, and syncing would take most of the time. */
REDIRECT(int, fsync, (UNUSED int fd))
{
    return fails(FAULT_IO) ? -1 : 0;
}

REDIRECT(int, open64, (const char *path, int flags, ...))
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return fails(FAULT_IO) ? -1 : real_open64(path, flags, mode);
}

REDIRECT(int, fcntl64, (int fd, int command, ...))
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    return fails(FAULT_IO) ? -1 : real_fcntl64(fd, command, argument);
}

__attribute__((constructor)) static void start(void)
{
    json_set_alloc_funcs(wrap_malloc, free);
    sqlite3_vfs *files = sqlite3_vfs_find(NULL);
    files->xSetSystemCall(files, "pread64", (sqlite3_syscall_ptr)wrap_pread64);
    files->xSetSystemCall(files, "pwrite64", (sqlite3_syscall_ptr)wrap_pwrite64);
    const char *path = getenv("DOGEAR_FAULTS");
    if (!path)
        return;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(plan != MAP_FAILED);
    close(fd);
}
