// What all kernels share. NVRTC has no standard headers, so the narrow types are defined here.
// Every kernel takes any number of blocks of THREADS threads, and every count is 64 bits wide.

typedef unsigned int u32;
typedef unsigned long long u64;

struct bf16 {
    unsigned short bits;
};

struct f16 {
    unsigned short bits;
};

template <class V> using In = const V* __restrict__;
template <class V> using Out = V* __restrict__;

#define THREADS 256
#define WARP 32
#define WARPS (THREADS / WARP)
#define TILE 1024
#define NO_ROW 0xffffffffu
#define LOWEST (-3.402823466e38f)

// Four blocks to a multiprocessor leave a thread 64 registers. Left to itself, ptxas spills to fit more.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 4)

// Each index below `count` goes to one thread, one warp or one block of the grid.
#define FOR_THREADS(i, count) \
    for (u64 i = (u64)blockIdx.x * THREADS + threadIdx.x; i < (count); i += (u64)gridDim.x * THREADS)
#define FOR_WARPS(i, count) \
    for (u64 i = (u64)blockIdx.x * WARPS + threadIdx.x / WARP; i < (count); i += (u64)gridDim.x * WARPS)
#define FOR_BLOCKS(i, count) for (u64 i = blockIdx.x; i < (count); i += gridDim.x)

// Each index below `count` goes to one thread of this warp, or of this block. Unrolling keeps
// several loads of a thread in flight.
#define UNROLLED _Pragma("unroll 4")
#define IN_WARP(i, count) UNROLLED for (u64 i = threadIdx.x % WARP; i < (count); i += WARP)
#define IN_BLOCK(i, count) UNROLLED for (u64 i = threadIdx.x; i < (count); i += THREADS)

// Each cell of a matrix goes to one thread. A block takes a tile of a row, so it seldom divides.
#define FOR_CELLS(row, column, rows, columns)                                                   \
    for (u64 tiles = ((columns) + TILE - 1) / TILE, tile = blockIdx.x; tile < (rows) * tiles;   \
         tile += gridDim.x)                                                                     \
        UNROLLED for (u64 row = tile / tiles, column = tile % tiles * TILE + threadIdx.x,       \
                 end = smaller(columns, (tile % tiles + 1) * TILE);                             \
             column < end; column += THREADS)

__device__ inline u64 smaller(u64 one, u64 other) { return one < other ? one : other; }

// SplitMix64, with the bits of the host's `mix`.
__device__ inline u64 mix(u64 state, u64 place) {
    u64 x = state + (place + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

__device__ inline float load(const float* from) { return *from; }

__device__ inline float load(const bf16* from) { return __uint_as_float((u32)from->bits << 16); }

__device__ inline float load(const f16* from) {
    u32 bits = from->bits, size = bits & 0x7fff;
    // The product moves the exponent's bias from 15 to 127, and normalizes a subnormal value.
    u32 wide = size >= 0x7c00 ? 0x7f800000 | size << 13
                              : __float_as_uint(__uint_as_float(size << 13) * 0x1p112f);
    return __uint_as_float((bits & 0x8000) << 16 | wide);
}

__device__ inline void store(float* to, float value) { *to = value; }

// Both narrow types round to nearest, with ties to even.
__device__ inline void store(bf16* to, float value) {
    u32 bits = __float_as_uint(value);
    to->bits = (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ inline void store(f16* to, float value) {
    u32 bits = __float_as_uint(value), size = bits & 0x7fffffff, narrow;
    if (size >= 0x47800000) {
        narrow = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {
        // Beside 0.5, the last bit of an f32 is worth the smallest subnormal f16.
        narrow = __float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000;
    } else {
        narrow = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    to->bits = (bits >> 16 & 0x8000) | narrow;
}

struct Sum {
    template <class V> __device__ static V of(V one, V other) { return one + other; }
};

struct Max {
    __device__ static float of(float one, float other) { return fmaxf(one, other); }
};

// Gives every thread of a warp the result. The order is fixed, so the bits are too.
template <class Join, class V> __device__ inline V warp_reduce(V value) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = Join::of(value, __shfl_xor_sync(0xffffffffu, value, distance));
    }
    return value;
}

// Gives every thread of a block the result.
template <class Join, class V> __device__ inline V block_reduce(V value) {
    __shared__ V of_warps[WARPS];
    value = warp_reduce<Join>(value);
    if (threadIdx.x % WARP == 0) {
        of_warps[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < WARPS; warp++) {
        value = Join::of(value, of_warps[warp]);
    }
    // The next reduction writes here again.
    __syncthreads();
    return value;
}
