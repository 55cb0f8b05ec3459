/* A limit that cannot be read is no limit. A cgroup is bound by each of its ancestors, and a
 * container may see only the last of them, at the top of the mount: so every level is tried. */
#include "common/machine.h"

#include <ctype.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/file.h"

#define UNKNOWN UINT64_MAX

/* The file's text, or an empty buffer. */
static struct buffer read_file(const char *directory, const char *name)
{
    struct buffer path = {0};
    struct buffer text = {0};
    struct error ignored;
    buffer_format(&path, "%s/%s", directory, name);
    if (path.failed || !file_read_text(&text, path.bytes, &ignored))
        buffer_free(&text);
    buffer_free(&path);
    return text;
}

/* The number after the first `key` in the file. UNKNOWN also stands for "max" and -1. */
static uint64_t read_number(const char *directory, const char *name, const char *key)
{
    struct buffer text = read_file(directory, name);
    const char *at = strstr(buffer_text(&text).bytes, key);
    uint64_t number = UNKNOWN;
    if (at) {
        at += strlen(key);
        at += strspn(at, " ");
        if (isdigit((unsigned char)*at))
            number = strtoull(at, NULL, 10);
    }
    buffer_free(&text);
    return number;
}

typedef uint64_t cgroup_limit(const char *directory);

/* The least limit of the group at `path` in a hierarchy, and of its ancestors. */
static uint64_t least_on_path(const char *root, const char *hierarchy, const char *path,
                              cgroup_limit *limit)
{
    char directory[PATH_MAX];
    int top = snprintf(NULL, 0, "%s/sys/fs/cgroup/%s", root, hierarchy);
    if (snprintf(directory, sizeof directory, "%s/sys/fs/cgroup/%s%s", root, hierarchy, path) >=
        (int)sizeof directory)
        return UNKNOWN;

    uint64_t least = limit(directory);
    for (char *slash; (slash = strrchr(directory + top, '/'));) {
        *slash = '\0';
        uint64_t here = limit(directory);
        least = MIN(least, here);
    }
    return least;
}

/* Each line of /proc/self/cgroup is ID:CONTROLLERS:PATH. Version 1 mounts each list of controllers
 * under its own name, and version 2 has one empty list. */
static uint64_t least_in_cgroups(const char *root, cgroup_limit *limit)
{
    struct buffer text = read_file(root, "proc/self/cgroup");
    uint64_t least = UNKNOWN;
    for (char *rest = text.bytes; rest;) {
        char *path = strsep(&rest, "\n");
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        uint64_t here = path ? least_on_path(root, controllers, path, limit) : UNKNOWN;
        least = MIN(least, here);
    }
    buffer_free(&text);
    return least;
}

static uint64_t quota_cores(const char *directory)
{
    uint64_t quota_us = read_number(directory, "cpu.max", "");
    uint64_t period_us = read_number(directory, "cpu.max", " ");
    if (quota_us == UNKNOWN) {
        quota_us = read_number(directory, "cpu.cfs_quota_us", "");
        period_us = read_number(directory, "cpu.cfs_period_us", "");
    }
    /* Rounded down: threads that work in step all wait for one that is throttled. */
    return quota_us == UNKNOWN || period_us == UNKNOWN || period_us == 0 ? UNKNOWN
                                                                         : quota_us / period_us;
}

static uint64_t allowed_cores(const char *root)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return (uint64_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);

    /* A core goes by the first of its hardware threads. */
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char name[96];
        snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%zu/topology/thread_siblings_list",
                 cpu);
        uint64_t first = read_number(root, name, "");
        CPU_SET(first < CPU_SETSIZE ? first : cpu, &cores);
    }
    return (uint64_t)CPU_COUNT(&cores);
}

uint32_t machine_cores_under(const char *root)
{
    uint64_t allowed = allowed_cores(root);
    uint64_t quota = least_in_cgroups(root, quota_cores);
    return (uint32_t)MAX(MIN(allowed, quota), 1);
}

struct memory_files {
    const char *limit;
    const char *usage;
    const char *file_pages[2]; /* keys in memory.stat; unlike "file", they leave out tmpfs */
};

static uint64_t room_by(const char *directory, const struct memory_files *files)
{
    uint64_t limit_bytes = read_number(directory, files->limit, "");
    uint64_t used_bytes = read_number(directory, files->usage, "");
    if (limit_bytes == UNKNOWN || used_bytes == UNKNOWN)
        return limit_bytes;
    for (size_t i = 0; i < COUNT_OF(files->file_pages); i++) {
        uint64_t file_bytes = read_number(directory, "memory.stat", files->file_pages[i]);
        if (file_bytes != UNKNOWN)
            used_bytes -= MIN(file_bytes, used_bytes);
    }
    return limit_bytes - MIN(used_bytes, limit_bytes);
}

static uint64_t room_bytes(const char *directory)
{
    static const struct memory_files limits[] = {
        {"memory.max", "memory.current", {"\nactive_file ", "\ninactive_file "}},
        {"memory.high", "memory.current", {"\nactive_file ", "\ninactive_file "}},
        {"memory.limit_in_bytes",
         "memory.usage_in_bytes",
         {"\ntotal_active_file ", "\ntotal_inactive_file "}},
    };
    uint64_t least = UNKNOWN;
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        uint64_t room = room_by(directory, &limits[i]);
        least = MIN(least, room);
    }
    return least;
}

size_t machine_free_bytes_under(const char *root)
{
    uint64_t available_kib = read_number(root, "proc/meminfo", "MemAvailable:");
    uint64_t available = available_kib != UNKNOWN
                             ? available_kib * KIB
                             : (uint64_t)sysconf(_SC_AVPHYS_PAGES) * (uint64_t)getpagesize();
    uint64_t room = least_in_cgroups(root, room_bytes);
    return (size_t)MIN(available, room);
}

uint32_t machine_cores(void)
{
    return machine_cores_under("");
}

size_t machine_free_bytes(void)
{
    return machine_free_bytes_under("");
}
