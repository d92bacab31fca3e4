// Copies between matrices of one shape. A stride is the distance between two rows.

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
