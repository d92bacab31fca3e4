// Merges attention to one block of keys into that to the blocks before it, as FlashAttention does.
// The block's `heads` and their `own_sums` are in the order of `split_heads` in attention.cu.
KERNEL merge_softmax(Out<float> output, Out<float> log_sums, In<float> heads, In<float> own_sums, In<u32> starts,
                     u64 sequences, u64 len, u64 key_heads, u64 group, u64 width) {
    FOR_WARPS(i, sequences * key_heads * len * group) {
        u64 sequence = i / group / len / key_heads, row = starts[sequence] + i / group % len;
        if (row >= starts[sequence + 1]) {
            continue;
        }
        u64 head = (row * key_heads + i / group / len % key_heads) * group + i % group;
        // Only the thread that replaces it may read it.
        bool is_first = threadIdx.x % WARP == 0;
        float before = warp_reduce<Max>(is_first ? log_sums[head] : LOWEST), peak = fmaxf(before, own_sums[i]);
        float old = expf(before - peak), added = expf(own_sums[i] - peak), total = old + added;
        if (is_first) {
            log_sums[head] = peak + logf(total);
        }
        IN_WARP(at, width) {
            output[head * width + at] = (output[head * width + at] * old + heads[i * width + at] * added) / total;
        }
    }
}
