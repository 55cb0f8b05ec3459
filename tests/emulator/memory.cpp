#include "tests/emulator/memory.h"

#include <csignal>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "common/base.h"
#include "tests/emulator/threads.h"

namespace emulator
{
namespace
{

constexpr size_t GUARD_BYTES = 256; /* also the alignment of allocations */
/* Guards and gaps take address space, but do not count as used. A card may claim to be larger than
 * this, which serves for plans. */
constexpr size_t SPACE_BYTES = 512 * MIB;

const Memory *memories[Memory::MOST_COUNT];
size_t memory_count;
struct sigaction earlier_action;

void explain_fault(int, siginfo_t *fault, void *)
{
    for (size_t i = 0; i < memory_count; i++) {
        if (memories[i]->surrounds(fault->si_addr))
            fail("device memory was used by %s", running_grid ? "another device" : "the host");
    }
    sigaction(SIGSEGV, &earlier_action, nullptr); /* the instruction faults again, into that */
}

void protect(void *base, int access)
{
    if (mprotect(base, SPACE_BYTES, access) != 0)
        fail("cannot protect device memory");
}

__attribute__((no_sanitize("address"))) bool guard_is_whole(const uint8_t *guard)
{
    uint8_t all = POISON;
    for (size_t i = 0; i < GUARD_BYTES; i++)
        all &= guard[i];
    return all == POISON;
}

} // namespace

bool ranges_hold(const Ranges &ranges, const void *address, size_t bytes)
{
    const auto *first = static_cast<const uint8_t *>(address);
    auto range = ranges.upper_bound(first);
    if (range == ranges.begin())
        return false;
    --range;
    return first + bytes <= range->first + range->second;
}

bool ranges_overlap(const Ranges &ranges, const void *address, size_t bytes)
{
    const auto *first = static_cast<const uint8_t *>(address);
    auto next = ranges.upper_bound(first);
    return ranges_hold(ranges, first, 1) || (next != ranges.end() && next->first < first + bytes);
}

Memory::Memory(size_t total) : total_bytes(total)
{
    void *space =
        mmap(nullptr, SPACE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED || memory_count == COUNT_OF(memories))
        fail("no room for a device's memory");
    madvise(space, SPACE_BYTES, MADV_HUGEPAGE); /* only makes `protect` faster */
    base = static_cast<uint8_t *>(space);
    if (memory_count == 0) {
        struct sigaction action = {};
        action.sa_sigaction = explain_fault;
        action.sa_flags = SA_SIGINFO;
        sigaction(SIGSEGV, &action, &earlier_action);
    }
    memories[memory_count++] = this;
}

void *Memory::allocate(size_t bytes)
{
    if (bytes > free_bytes())
        return nullptr;
    size_t offset = GUARD_BYTES;
    for (const auto &[start, length] : allocations) {
        if (base + offset + bytes + 2 * GUARD_BYTES <= start)
            break;
        offset = round_up(start - base + length, GUARD_BYTES) + 2 * GUARD_BYTES;
    }
    if (offset + bytes + GUARD_BYTES > SPACE_BYTES)
        return nullptr;

    uint8_t *guarded = base + offset - GUARD_BYTES;
    map();
    ASAN_UNPOISON_MEMORY_REGION(guarded, bytes + 2 * GUARD_BYTES);
    memset(guarded, POISON, bytes + 2 * GUARD_BYTES);
    ASAN_POISON_MEMORY_REGION(guarded, GUARD_BYTES);
    ASAN_POISON_MEMORY_REGION(base + offset + bytes, GUARD_BYTES);
    unmap();
    allocations[base + offset] = bytes;
    return base + offset;
}

bool Memory::release(void *address)
{
    auto allocation = allocations.find(static_cast<uint8_t *>(address));
    if (allocation == allocations.end())
        return false;
    ASAN_POISON_MEMORY_REGION(address, allocation->second);
    allocations.erase(allocation);
    return true;
}

bool Memory::holds(const void *address, size_t bytes) const
{
    return ranges_hold(allocations, address, bytes);
}

bool Memory::surrounds(const void *address) const
{
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base) < SPACE_BYTES;
}

size_t Memory::free_bytes() const
{
    size_t bytes = total_bytes;
    for (const auto &allocation : allocations)
        bytes -= allocation.second;
    return bytes;
}

void Memory::map()
{
    if (map_count++ == 0)
        protect(base, PROT_READ | PROT_WRITE);
}

void Memory::unmap()
{
    if (--map_count == 0)
        protect(base, PROT_NONE);
}

void Memory::check_guards_and_unmap()
{
    for (const auto &[start, length] : allocations) {
        if (!guard_is_whole(start - GUARD_BYTES) || !guard_is_whole(start + length))
            fail("a write just outside an allocation of %zu bytes", length);
    }
    unmap();
}

} // namespace emulator
