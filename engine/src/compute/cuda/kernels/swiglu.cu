// SwiGLU. An input row has `width` gates, and then `width` values.

KERNEL NAMED(swiglu)(In<T> input, Out<T> output, u64 rows, u64 width) {
    FOR_CELLS(row, column, rows, width) {
        u64 at = 2 * row * width + column;
        float gate = load(&input[at]), open = 1.0f / (1.0f + expf(-gate));
        store(&output[row * width + column], gate * open * load(&input[at + width]));
    }
}

KERNEL NAMED(swiglu_backward)(In<T> input, In<T> upstream, Out<T> gradient, u64 rows, u64 width) {
    FOR_CELLS(row, column, rows, width) {
        u64 at = 2 * row * width + column;
        float gate = load(&input[at]), open = 1.0f / (1.0f + expf(-gate));
        float above = load(&upstream[row * width + column]);
        store(&gradient[at], above * load(&input[at + width]) * open * (1.0f + gate * (1.0f - open)));
        store(&gradient[at + width], above * gate * open);
    }
}
