// Adds and sums the rows of a matrix.

// With a stride of 0, one row of values is added to each row.
KERNEL NAMED(add)(In<T> values, u64 values_stride, Out<T> sums, u64 sums_stride, u64 rows, u64 columns) {
    FOR_CELLS(row, column, rows, columns) {
        T* sum = &sums[row * sums_stride + column];
        store(sum, load(sum) + load(&values[row * values_stride + column]));
    }
}

// The rows `places[starts[i]..starts[i + 1]]` of the values go to `rows[i]`. Those differ, so one
// thread makes each sum, and no atomics are needed.
KERNEL NAMED(add_rows)(In<T> values, In<u32> rows, In<u32> starts, In<u32> places, Out<float> table,
                       u64 count, u64 width) {
    FOR_CELLS(i, column, count, width) {
        float* cell = &table[rows[i] * width + column];
        float sum = *cell;
        for (u64 at = starts[i]; at < starts[i + 1]; at++) {
            sum += load(&values[places[at] * width + column]);
        }
        *cell = sum;
    }
}

// Sums each run of `rows_at_once` rows into one row of `partials`. `sum_partials` adds those up.
KERNEL NAMED(sum_rows)(In<T> values, u64 stride, Out<float> partials, u64 rows, u64 width, u64 rows_at_once) {
    FOR_THREADS(cell, (rows + rows_at_once - 1) / rows_at_once * width) {
        u64 first = cell / width * rows_at_once, column = cell % width;
        float sum = 0.0f;
        for (u64 row = first; row < smaller(rows, first + rows_at_once); row++) {
            sum += load(&values[row * stride + column]);
        }
        partials[cell] = sum;
    }
}
