// The optimizers. They round as the host's do, so state may move between the two with no change in
// the bits. `working`, unless it is null, gets a copy of the new weights.

KERNEL NAMED(adamw)(Out<float> weights, In<float> gradient, Out<T> working, u64 len, Out<float> firsts,
                    Out<float> seconds, float scale, float first_rate, float second_kept,
                    float second_rate, float root_scale, float eps, float weight_kept, float step_size) {
    FOR_THREADS(i, len) {
        float scaled = gradient[i] * scale, first = firsts[i];
        first += (scaled - first) * first_rate;
        float second = seconds[i] * second_kept + scaled * scaled * second_rate;
        float weight = weights[i] * weight_kept - step_size * (first / (sqrtf(second) * root_scale + eps));
        firsts[i] = first;
        seconds[i] = second;
        weights[i] = weight;
        if (working) {
            store(&working[i], weight);
        }
    }
}

// `velocity` is null without momentum.
KERNEL NAMED(sgd)(Out<float> weights, In<float> gradient, Out<T> working, u64 len, Out<float> velocity,
                  float scale, float lr, float momentum, float decay) {
    FOR_THREADS(i, len) {
        float weight = weights[i], direction = gradient[i] * scale + decay * weight;
        if (velocity) {
            direction += velocity[i] * momentum;
            velocity[i] = direction;
        }
        weight -= lr * direction;
        weights[i] = weight;
        if (working) {
            store(&working[i], weight);
        }
    }
}
