// The forward pass of the cross-entropy, in which a rank may have only a part of the vocabulary.

// Stores each row's log-sum-exp and its target's logit. It reads a row once, with a running
// maximum (Milakov and Gimelshein, 2018).
KERNEL log_sum_exp(In<float> logits, In<u32> targets, Out<float> pairs, u64 rows, u64 width) {
    FOR_BLOCKS(row, rows) {
        const float* own = &logits[row * width];
        float peak = LOWEST, total = 0.0f;
        IN_BLOCK(column, width) {
            float logit = own[column];
            if (logit > peak) {
                total = total * expf(peak - logit) + 1.0f;
                peak = logit;
            } else {
                total += expf(logit - peak);
            }
        }
        float highest = block_reduce<Max>(peak);
        total = block_reduce<Sum>(total * expf(peak - highest));
        if (threadIdx.x == 0) {
            pairs[2 * row] = highest + logf(total);
            pairs[2 * row + 1] = targets[row] == NO_ROW ? 0.0f : own[targets[row]];
        }
    }
}

// Joins the pairs of all parts, and adds the rows' losses to `loss`. It takes one block.
KERNEL cross_entropy(In<float> pairs, Out<float> totals, Out<double> loss, u64 parts, u64 rows) {
    double sum = 0.0;
    IN_BLOCK(row, rows) {
        float peak = LOWEST, total = 0.0f, logit = 0.0f;
        for (u64 part = 0; part < parts; part++) {
            peak = fmaxf(peak, pairs[2 * (part * rows + row)]);
        }
        for (u64 part = 0; part < parts; part++) {
            total += expf(pairs[2 * (part * rows + row)] - peak);
            logit += pairs[2 * (part * rows + row) + 1];
        }
        total = peak + logf(total);
        totals[row] = total;
        sum += (double)total - logit;
    }
    sum = block_reduce<Sum>(sum);
    if (threadIdx.x == 0) {
        *loss += sum;
    }
}
