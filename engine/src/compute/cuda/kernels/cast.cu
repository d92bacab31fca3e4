// Copies between matrices, which may change the type. A stride is the distance between two rows.

KERNEL NAMED(narrow)(In<float> from, u64 from_stride, Out<T> to, u64 to_stride, u64 rows, u64 columns) {
    FOR_CELLS(row, column, rows, columns) {
        store(&to[row * to_stride + column], from[row * from_stride + column]);
    }
}

KERNEL NAMED(widen)(In<T> from, u64 from_stride, Out<float> to, u64 to_stride, u64 rows, u64 columns) {
    FOR_CELLS(row, column, rows, columns) {
        to[row * to_stride + column] = load(&from[row * from_stride + column]);
    }
}

KERNEL NAMED(copy)(In<T> from, u64 from_stride, Out<T> to, u64 to_stride, u64 rows, u64 columns) {
    FOR_CELLS(row, column, rows, columns) {
        to[row * to_stride + column] = from[row * from_stride + column];
    }
}

KERNEL NAMED(gather_rows)(In<T> table, In<u32> rows, Out<T> output, u64 count, u64 width) {
    FOR_CELLS(place, column, count, width) {
        u32 row = rows[place];
        store(&output[place * width + column], row == NO_ROW ? 0.0f : load(&table[row * width + column]));
    }
}
