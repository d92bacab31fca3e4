// RMSNorm. A row has `pieces` pieces of `width`, and a warp takes one piece.

__device__ inline float NAMED(reciprocal_rms)(const T* piece, u64 width, float eps) {
    float squares = 0.0f;
    IN_WARP(i, width) {
        float value = load(&piece[i]);
        squares += value * value;
    }
    return 1.0f / sqrtf(warp_reduce<Sum>(squares) / width + eps);
}

KERNEL NAMED(rms_norm)(In<T> input, u64 input_stride, In<T> weight, Out<T> output, u64 output_stride,
                       u64 rows, u64 pieces, u64 width, float eps) {
    FOR_WARPS(piece, rows * pieces) {
        u64 row = piece / pieces, start = piece % pieces * width;
        const T* from = &input[row * input_stride + start];
        float scale = NAMED(reciprocal_rms)(from, width, eps);
        IN_WARP(i, width) {
            store(&output[row * output_stride + start + i], load(&from[i]) * scale * load(&weight[i]));
        }
    }
}

KERNEL NAMED(rms_norm_backward)(In<T> input, u64 input_stride, In<T> weight, In<T> upstream,
                                u64 upstream_stride, Out<T> gradient, u64 gradient_stride,
                                Out<float> scales, u64 rows, u64 pieces, u64 width, float eps) {
    FOR_WARPS(piece, rows * pieces) {
        u64 row = piece / pieces, start = piece % pieces * width;
        const T* from = &input[row * input_stride + start];
        const T* above = &upstream[row * upstream_stride + start];
        float scale = NAMED(reciprocal_rms)(from, width, eps), along = 0.0f;
        IN_WARP(i, width) along += load(&above[i]) * load(&weight[i]) * load(&from[i]);
        // The part along the piece itself changes only its length, which the norm removes.
        along = warp_reduce<Sum>(along) * scale * scale / width;
        IN_WARP(i, width) {
            float weighted = load(&above[i]) * load(&weight[i]);
            store(&gradient[row * gradient_stride + start + i], (weighted - load(&from[i]) * along) * scale);
        }
        if (threadIdx.x % WARP == 0) {
            scales[piece] = scale;
        }
    }
}

// The weight's gradient from each run of `rows_at_once` rows. `sum_partials` adds those up.
KERNEL NAMED(rms_norm_weight_backward)(In<T> input, u64 input_stride, In<T> upstream, u64 upstream_stride,
                                       In<float> scales, u64 pieces, Out<float> partials, u64 rows,
                                       u64 width, u64 rows_at_once) {
    FOR_THREADS(cell, (rows + rows_at_once - 1) / rows_at_once * width) {
        u64 first = cell / width * rows_at_once;
        float sum = 0.0f;
        for (u64 row = first; row < smaller(rows, first + rows_at_once); row++) {
            for (u64 piece = 0, column = cell % width; piece < pieces; piece++, column += width) {
                float above = load(&upstream[row * upstream_stride + column]);
                sum += above * load(&input[row * input_stride + column]) * scales[row * pieces + piece];
            }
        }
        partials[cell] = sum;
    }
}
