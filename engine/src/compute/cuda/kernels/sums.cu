// Sums in two stages, since atomics would add in another order in each run.

KERNEL sum_partials(In<float> partials, Out<float> sums, u64 count, u64 width, u64 adds) {
    FOR_THREADS(column, width) {
        float sum = adds ? sums[column] : 0.0f;
        for (u64 part = 0; part < count; part++) {
            sum += partials[part * width + column];
        }
        sums[column] = sum;
    }
}

// Each block stores one partial sum.
KERNEL sum_of_squares(In<float> values, u64 len, Out<double> partials) {
    double sum = 0.0;
    FOR_THREADS(i, len) {
        double value = values[i];
        sum += value * value;
    }
    sum = block_reduce<Sum>(sum);
    if (threadIdx.x == 0) {
        partials[blockIdx.x] = sum;
    }
}

// It takes one block.
KERNEL sum_doubles(In<double> values, u64 len, Out<double> total) {
    double sum = 0.0;
    IN_BLOCK(i, len) sum += values[i];
    sum = block_reduce<Sum>(sum);
    if (threadIdx.x == 0) {
        *total = sum;
    }
}

// As in engine/src/kernel/squares.rs.
#define DIGITS 18

// Leaves 32 bits in each of a column's digits but the last.
__device__ inline void carry(u64 (*digits)[THREADS], u32 column) {
    for (int place = 0; place + 1 < DIGITS; place++) {
        digits[place + 1][column] += digits[place][column] >> 32;
        digits[place][column] &= 0xffffffffu;
    }
}

// Each block stores the digits of one partial sum.
KERNEL exact_squares(In<float> values, u64 len, Out<u32> partials) {
    // A column for each thread, since registers cannot be indexed by a value's exponent.
    __shared__ u64 digits[DIGITS][THREADS];
    u32 own = threadIdx.x;
    for (int place = 0; place < DIGITS; place++) {
        digits[place][own] = 0;
    }
    FOR_THREADS(i, len) {
        u32 bits = __float_as_uint(values[i]), exponent = bits >> 23 & 0xff;
        u64 significand = (bits & 0x7fffff) | (exponent ? 0x800000 : 0), square = significand * significand;
        u32 shift = exponent ? 2 * (exponent - 1) : 0;
        u64 upper = square >> (32 - shift % 32);
        digits[shift / 32][own] += (u32)(square << shift % 32);
        digits[shift / 32 + 1][own] += (u32)upper;
        digits[shift / 32 + 2][own] += upper >> 32;
    }
    carry(digits, own);
    __syncthreads();
    if (own < DIGITS) {
        UNROLLED for (int column = 1; column < THREADS; column++) {
            digits[own][0] += digits[own][column];
        }
    }
    __syncthreads();
    if (own == 0) {
        carry(digits, 0);
        for (int place = 0; place < DIGITS; place++) {
            partials[(u64)blockIdx.x * DIGITS + place] = (u32)smaller(digits[place][0], 0xffffffffu);
        }
    }
}
