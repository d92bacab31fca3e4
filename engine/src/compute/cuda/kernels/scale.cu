// A product with a number, and dropout. A value's place in the mask is `first` + row * `width` + column.

KERNEL NAMED(scale)(In<T> values, u64 values_stride, Out<T> results, u64 results_stride, u64 rows, u64 columns,
                    float factor, u64 adds, u64 key, u64 threshold, u64 first, u64 width) {
    FOR_CELLS(row, column, rows, columns) {
        bool is_kept = threshold == 0 || mix(key, first + row * width + column) >= threshold;
        float own = is_kept ? load(&values[row * values_stride + column]) * factor : 0.0f;
        T* result = &results[row * results_stride + column];
        store(result, adds ? load(result) + own : own);
    }
}
