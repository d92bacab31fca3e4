// What CUDA gives a kernel, for kernels that are compiled as C++. The compiler's thread sanitizer calls
// the hooks at the end before every access to memory, and they check it in place of its own library.
// kernels.rs drives this, one launch at a time.

#include <cstdint>
#include <cstring>
#include <unordered_map>

#include "runtime.h"

extern "C" char __bss_start[], _end[];

namespace {

// Who has used one address of shared memory, and between which two barriers.
struct Shadow {
    bool is_written = false;
    uint32_t writer = 0, written_in = 0;
    bool is_read = false, has_other_readers = false;
    uint32_t reader = 0, read_in = 0;
};

Launch* launch;
std::unordered_map<uintptr_t, Shadow> shadows;
// Two rows, so that no lane overwrites a value before its partner has read it.
uint64_t lanes[2][1024];
uint8_t shuffles[1024];

void check_shared(uintptr_t address, bool is_write) {
    Shadow& shadow = shadows[address];
    uint32_t thread = launch->thread, phase = launch->barriers;
    bool follows_write = shadow.is_written && shadow.written_in == phase && shadow.writer != thread;
    bool was_read = shadow.is_read && shadow.read_in == phase;
    if (follows_write || (is_write && was_read && (shadow.has_other_readers || shadow.reader != thread))) {
        launch->fail("two threads use shared memory with no barrier between them");
    }
    if (is_write) {
        shadow.is_written = true, shadow.writer = thread, shadow.written_in = phase;
    } else if (!shadow.is_written) {
        launch->fail("a thread reads shared memory with no barrier after a write to it");
    } else {
        shadow.has_other_readers = was_read && (shadow.has_other_readers || shadow.reader != thread);
        shadow.is_read = true, shadow.reader = thread, shadow.read_in = phase;
    }
}

inline void check(void* pointer, uintptr_t size, bool is_write) {
    uintptr_t address = (uintptr_t)pointer;
    if (address & (size - 1)) {
        launch->fail("a kernel's access is misaligned");
    }
    // They are sorted from the highest address, so the first that starts low enough is the nearest.
    for (Array* array = launch->arrays; array < launch->arrays + launch->array_count; array++) {
        if (address >= array->start && address + size <= array->limit) {
            if (is_write && array->is_const) {
                launch->fail("a kernel overruns an array, and writes to one that it only reads");
            }
            uintptr_t& end = is_write ? array->written_end : array->read_end;
            end = end > address + size ? end : address + size;
            return;
        }
    }
    if (address >= (uintptr_t)__bss_start && address < (uintptr_t)_end) {
        return check_shared(address, is_write);
    }
    if (address - (uintptr_t)__builtin_frame_address(0) > 32768) {
        launch->fail("a kernel overruns its allocation");
    }
}

}  // namespace

Index standin_thread() { return {launch->thread}; }
Index standin_block() { return {launch->block}; }
Index standin_grid() { return {launch->blocks}; }
void __syncthreads() { launch->wait(true); }

uint64_t standin_shuffle(unsigned mask, uint64_t value, int distance) {
    if (mask != 0xffffffffu) {
        launch->fail("only shuffles of whole warps are supported");
    }
    uint32_t thread = launch->thread;
    uint64_t* row = lanes[shuffles[thread]++ % 2];
    row[thread] = value;
    launch->wait(false);
    return row[thread ^ distance];
}

#pragma GCC visibility push(default)
extern "C" void standin_begin_block(Launch* current) {
    launch = current;
    shadows.clear();
    memset(shuffles, 0, sizeof shuffles);
}
#pragma GCC visibility pop

#define HOOKS(size)                                                           \
    extern "C" void __tsan_read##size(void* at) { check(at, size, false); } \
    extern "C" void __tsan_write##size(void* at) { check(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(void* at, uintptr_t size) { check(at, size, false); }
extern "C" void __tsan_write_range(void* at, uintptr_t size) { check(at, size, true); }
extern "C" void __tsan_init() {}
