/* The method that every driver shares with `rankwise bench`. */
#ifndef METHOD_H
#define METHOD_H

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { WARM_UP_BATCHES = 2, TIMED_BATCHES = 9 };

/* A library's calls. Each is collective and blocks. */
struct library {
    void (*sum)(float *values, long count);
    void (*max)(double *value);
    void (*barrier)(void);
};

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* Has rank 0 print the median, over batches, of the slowest rank's mean time for an in-place sum. */
static void measure(struct library library, int rank, long bytes) {
    long count = bytes / (long)sizeof(float);
    int calls = bytes <= 64 << 10 ? 60 : bytes <= 4 << 20 ? 20 : 3;
    float *values = (float *)malloc(bytes);
    double means[WARM_UP_BATCHES + TIMED_BATCHES], *timed = means + WARM_UP_BATCHES;
    for (int batch = 0; batch < WARM_UP_BATCHES + TIMED_BATCHES; batch++) {
        for (long index = 0; index < count; index++) values[index] = (index + 7 * rank) % 61;
        library.barrier();
        double start = microseconds();
        for (int call = 0; call < calls; call++) library.sum(values, count);
        means[batch] = (microseconds() - start) / calls;
        library.max(&means[batch]);
    }
    qsort(timed, TIMED_BATCHES, sizeof *timed, compare);
    if (rank == 0) printf("{\"bytes\":%ld,\"median_us\":%f}\n", bytes, timed[TIMED_BATCHES / 2]);
    free(values);
}

#endif
