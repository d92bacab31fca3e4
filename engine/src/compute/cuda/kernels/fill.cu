KERNEL fill(Out<float> values, u64 len, float value) {
    FOR_THREADS(i, len) values[i] = value;
}
