/* Cores and memory, read from made-up /proc and /sys trees. */
#include "tests/unit/scratch.h"

#include <sched.h>

#include "common/machine.h"

static uint32_t allowed_threads(void)
{
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    return (uint32_t)CPU_COUNT(&allowed);
}

static void test_threads_of_one_core_count_once(void **state)
{
    struct scratch *scratch = *state;
    assert_int_equal(machine_cores_under(scratch->root), allowed_threads());
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        const char *name = arena_format(
            &scratch->arena, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
        scratch_write(scratch, name, "0-1023\n");
    }
    assert_int_equal(machine_cores_under(scratch->root), 1);
}

static void test_version_2_quota_of_an_ancestor(void **state)
{
    struct scratch *scratch = *state;
    scratch_write(scratch, "proc/self/cgroup", "0::/a/b\n");
    scratch_write(scratch, "sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
    assert_int_equal(machine_cores_under(scratch->root), allowed_threads());
    scratch_write(scratch, "sys/fs/cgroup/a/cpu.max", "100000 50000\n");
    assert_int_equal(machine_cores_under(scratch->root), MIN(allowed_threads(), 2));
    scratch_write(scratch, "sys/fs/cgroup/a/cpu.max", "150000 100000\n");
    assert_int_equal(machine_cores_under(scratch->root), 1);
}

static void test_version_1_quota_in_a_container(void **state)
{
    struct scratch *scratch = *state;
    scratch_write(scratch, "proc/self/cgroup", "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n");
    scratch_write(scratch, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    scratch_write(scratch, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    assert_int_equal(machine_cores_under(scratch->root), allowed_threads());
    scratch_write(scratch, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
    assert_int_equal(machine_cores_under(scratch->root), 1);
}

static void test_version_2_memory(void **state)
{
    struct scratch *scratch = *state;
    scratch_write(scratch, "proc/meminfo", "MemFree:  1 kB\nMemAvailable:   2048 kB\n");
    scratch_write(scratch, "proc/self/cgroup", "0::/a\n");
    scratch_write(scratch, "sys/fs/cgroup/a/memory.max", "max\n");
    scratch_write(scratch, "sys/fs/cgroup/a/memory.current", "700\n");
    scratch_write(scratch, "sys/fs/cgroup/a/memory.stat",
                  "anon 300\nfile 400\ninactive_file 200\nactive_file 50\n");
    assert_int_equal(machine_free_bytes_under(scratch->root), 2 * MIB);
    scratch_write(scratch, "sys/fs/cgroup/a/memory.max", "1000\n");
    assert_int_equal(machine_free_bytes_under(scratch->root), 550);
    scratch_write(scratch, "sys/fs/cgroup/a/memory.high", "400\n");
    assert_int_equal(machine_free_bytes_under(scratch->root), 0);
}

static void test_version_1_memory(void **state)
{
    struct scratch *scratch = *state;
    scratch_write(scratch, "proc/meminfo", "MemAvailable: 2048 kB\n");
    scratch_write(scratch, "proc/self/cgroup", "5:memory:/job\n0::/\n");
    scratch_write(scratch, "sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    scratch_write(scratch, "sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1000\n");
    scratch_write(scratch, "sys/fs/cgroup/memory/job/memory.usage_in_bytes", "700\n");
    scratch_write(scratch, "sys/fs/cgroup/memory/job/memory.stat",
                  "cache 9\nactive_file 1\ntotal_inactive_file 20\ntotal_active_file 30\n");
    assert_int_equal(machine_free_bytes_under(scratch->root), 350);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(test_threads_of_one_core_count_once),
        SCRATCH_TEST(test_version_2_quota_of_an_ancestor),
        SCRATCH_TEST(test_version_1_quota_in_a_container),
        SCRATCH_TEST(test_version_2_memory),
        SCRATCH_TEST(test_version_1_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
