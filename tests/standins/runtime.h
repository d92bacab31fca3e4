// CUDA's keywords and built-ins in C++, and what the kernels' library shares with kernels.rs.

#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

// One pointer that a kernel is given. Its allocation ends at `limit`.
struct Array {
    uintptr_t start, limit, read_end, written_end;
    bool is_const;
};

struct Launch {
    uint32_t thread, block, blocks, barriers;
    Array* arrays;
    uintptr_t array_count;
    // Suspends this thread until its warp or its block has come as far.
    void (*wait)(bool is_for_block);
    void (*fail)(const char* contract);
};

struct Index {
    unsigned x;
};

__attribute__((pure)) Index standin_thread();
__attribute__((pure)) Index standin_block();
__attribute__((pure)) Index standin_grid();
uint64_t standin_shuffle(unsigned mask, uint64_t value, int distance);
void __syncthreads();

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static
#define threadIdx standin_thread()
#define blockIdx standin_block()
#define gridDim standin_grid()
#define __float_as_uint(value) __builtin_bit_cast(unsigned, (float)(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define __longlong_as_double(bits) __builtin_bit_cast(double, (long long)(bits))

template <class V> V __shfl_xor_sync(unsigned mask, V value, int distance) {
    using Bits = std::conditional_t<sizeof(V) == 8, uint64_t, uint32_t>;
    return __builtin_bit_cast(V, (Bits)standin_shuffle(mask, __builtin_bit_cast(Bits, value), distance));
}

// A kernel's parameters as letters: `r` for a pointer to const, `w` for another, or else the size.
template <class V> constexpr char letter_of() {
    if (std::is_pointer_v<V>) {
        return std::is_const_v<std::remove_pointer_t<V>> ? 'r' : 'w';
    }
    return '0' + sizeof(V);
}

template <class V> __attribute__((no_sanitize_thread, noipa)) V argument(const uint64_t* slot) {
    V value;
    __builtin_memcpy(&value, slot, sizeof value);
    return value;
}

template <auto kernel> struct Entry;
template <class... V, void (*kernel)(V...)> struct Entry<kernel> {
    static constexpr char letters[] = {letter_of<V>()..., 0};
    template <size_t... I> static void call(const uint64_t* slots, std::index_sequence<I...>) {
        kernel(argument<V>(slots + I)...);
    }
};

template <auto kernel> void run(const uint64_t* slots) {
    Entry<kernel>::call(slots, std::make_index_sequence<sizeof Entry<kernel>::letters - 1>());
}

#define EXPORT extern "C" __attribute__((visibility("default")))
#define ENTRY(name)                                                        \
    EXPORT const char* letters_of_##name() { return Entry<name>::letters; } \
    EXPORT void run_##name(const uint64_t* slots) { run<name>(slots); }
