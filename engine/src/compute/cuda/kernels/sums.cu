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
