// The gradient of the logits, from each row's log-sum-exp. In f32 it may take their place.
KERNEL NAMED(cross_entropy_backward)(const float* logits, In<float> totals, In<u32> targets, T* gradient,
                                     u64 rows, u64 width, float scale) {
    FOR_CELLS(row, column, rows, width) {
        float value = expf(logits[row * width + column] - totals[row]) * scale;
        store(&gradient[row * width + column], column == targets[row] ? value - scale : value);
    }
}
