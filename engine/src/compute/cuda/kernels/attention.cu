// What attention needs beside its products.
//
// Rows are [sequence, token][key head, head of its group, width], and sequence s has the rows from
// starts[s] to starts[s + 1]. The products take the heads as [sequence, key head][token, head of its
// group][width], so that a block of queries is one matrix, with every sequence padded to `len` tokens.
// With `rope`, element i of a head is rotated with element i + width / 2.

// Padding becomes zeros. It comes last, so no token attends to it.
KERNEL NAMED(split_heads)(In<T> rows, u64 stride, Out<T> heads, In<float> rope, In<u32> starts,
                          u64 sequences, u64 len, u64 key_heads, u64 group, u64 width) {
    u64 pairs = width / 2;
    FOR_WARPS(i, sequences * len * key_heads) {
        u64 sequence = i / key_heads / len, position = i / key_heads % len, key_head = i % key_heads;
        u64 row = starts[sequence] + position, from = row * stride + key_head * group * width;
        bool is_token = row < starts[sequence + 1];
        T* to = &heads[((sequence * key_heads + key_head) * len + position) * group * width];
        for (u64 pair = threadIdx.x % WARP; pair < pairs; pair += WARP) {
            float cosine = rope ? rope[position * width + pair] : 1.0f;
            float sine = rope ? rope[position * width + pairs + pair] : 0.0f;
            for (u64 at = pair; at < group * width; at += width) {
                float x = is_token ? load(&rows[from + at]) : 0.0f;
                float y = is_token ? load(&rows[from + at + pairs]) : 0.0f;
                store(&to[at], x * cosine - y * sine);
                store(&to[at + pairs], y * cosine + x * sine);
            }
        }
    }
}

// Undoes `split_heads`, and its rotation.
KERNEL NAMED(merge_heads)(Out<T> rows, u64 stride, In<float> heads, In<float> rope, In<u32> starts,
                          u64 sequences, u64 len, u64 key_heads, u64 group, u64 width) {
    u64 pairs = width / 2;
    FOR_WARPS(i, sequences * len * key_heads) {
        u64 sequence = i / key_heads / len, position = i / key_heads % len, key_head = i % key_heads;
        u64 row = starts[sequence] + position;
        if (row >= starts[sequence + 1]) {
            continue;
        }
        const float* from = &heads[((sequence * key_heads + key_head) * len + position) * group * width];
        T* to = &rows[row * stride + key_head * group * width];
        for (u64 pair = threadIdx.x % WARP; pair < pairs; pair += WARP) {
            float cosine = rope ? rope[position * width + pair] : 1.0f;
            float sine = rope ? rope[position * width + pairs + pair] : 0.0f;
            for (u64 at = pair; at < group * width; at += width) {
                float x = from[at], y = from[at + pairs];
                store(&to[at], x * cosine + y * sine);
                store(&to[at + pairs], y * cosine - x * sine);
            }
        }
    }
}

// Scores are matrices of `height` rows and `stride` columns: `group` rows for each query, of which the
// first has its own key in column `first`. A query sees the last `window` keys up to its own, less the
// last `skipped`, and the rest of its row becomes zero. A column before those gives a `key` that wraps
// around, beyond `seen`. `log_sums` may be null, and has a row for each matrix.
KERNEL NAMED(softmax)(In<float> scores, Out<T> probabilities, Out<float> log_sums, u64 sums_stride, u64 rows,
                      u64 height, u64 stride, u64 first, u64 group, u64 window, u64 skipped) {
    FOR_WARPS(row, rows) {
        u64 end = first + row % height / group + 1, start = end - smaller(end, window);
        u64 seen = end - start - skipped;
        const float* own = &scores[row * stride + start];
        float peak = LOWEST, total = 0.0f;
        IN_WARP(key, seen) peak = fmaxf(peak, own[key]);
        peak = warp_reduce<Max>(peak);
        IN_WARP(key, seen) total += expf(own[key] - peak);
        total = warp_reduce<Sum>(total);
        if (log_sums && threadIdx.x % WARP == 0) {
            log_sums[row / height * sums_stride + row % height] = peak + logf(total);
        }
        float share = 1.0f / total;
        IN_WARP(column, stride) {
            u64 key = column - start;
            store(&probabilities[row * stride + column], key < seen ? expf(own[key] - peak) * share : 0.0f);
        }
    }
}

// Computes the probabilities again, and from their gradient `upstream` that of the scores. If the scores
// are only a part of their softmax, `totals` has the pairs of `split_totals`, in a row for each matrix.
KERNEL NAMED(softmax_backward)(In<float> scores, In<float> upstream, Out<T> probabilities, Out<T> gradient,
                               In<float> totals, u64 totals_stride, u64 rows, u64 height, u64 stride,
                               u64 first, u64 group, u64 window, u64 skipped) {
    FOR_WARPS(row, rows) {
        u64 end = first + row % height / group + 1, start = end - smaller(end, window);
        u64 seen = end - start - skipped;
        const float *own = &scores[row * stride + start], *above = &upstream[row * stride + start];
        float peak = LOWEST, share = 1.0f, mean = 0.0f;
        if (totals) {
            const float* pair = &totals[row / height * totals_stride + row % height * 2];
            peak = pair[0];
            mean = pair[1];
        } else {
            float total = 0.0f;
            IN_WARP(key, seen) peak = fmaxf(peak, own[key]);
            peak = warp_reduce<Max>(peak);
            IN_WARP(key, seen) {
                float power = expf(own[key] - peak);
                total += power;
                mean += power * above[key];
            }
            share = 1.0f / warp_reduce<Sum>(total);
            mean = warp_reduce<Sum>(mean) * share;
        }
        IN_WARP(column, stride) {
            u64 key = column - start;
            float probability = key < seen ? expf(own[key] - peak) * share : 0.0f;
            store(&probabilities[row * stride + column], probability);
            store(&gradient[row * stride + column], key < seen ? (above[key] - mean) * probability : 0.0f);
        }
    }
}

// Gives each query, in the order of `split_heads`, its log-sum-exp and the product of its output with
// that output's gradient. Padding gets zeros.
KERNEL NAMED(split_totals)(In<T> output, In<T> upstream, In<float> log_sums, Out<float> totals, In<u32> starts,
                           u64 sequences, u64 len, u64 key_heads, u64 group, u64 width) {
    FOR_WARPS(i, sequences * key_heads * len * group) {
        u64 sequence = i / group / len / key_heads, row = starts[sequence] + i / group % len;
        u64 head = (row * key_heads + i / group / len % key_heads) * group + i % group;
        bool is_token = row < starts[sequence + 1];
        float mean = 0.0f;
        IN_WARP(at, is_token ? width : 0) {
            mean += load(&output[head * width + at]) * load(&upstream[head * width + at]);
        }
        mean = warp_reduce<Sum>(mean);
        if (threadIdx.x % WARP == 0) {
            totals[2 * i] = is_token ? log_sums[head] : 0.0f;
            totals[2 * i + 1] = mean;
        }
    }
}
