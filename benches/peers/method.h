/* The method that every driver shares with `rankwise bench`. */
#ifndef METHOD_H
#define METHOD_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WARM_UP_BATCHES = 2, TIMED_BATCHES = 9 };

enum op { ALL_REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, OPS };

/* `whole` has `count` values, and so has `other`, of which a gather or scatter uses one rank's part. */
struct call {
    enum op op;
    float *whole, *other;
    long count, part;
};

/* A library's calls. Each is collective and blocks. */
struct library {
    void (*run)(struct call call);
    void (*max)(double *value);
    void (*barrier)(void);
};

static enum op op_named(const char *name) {
    const char *names[OPS] = {"all-reduce", "broadcast", "all-gather", "reduce-scatter", "all-to-all"};
    for (int op = 0; op < OPS; op++) {
        if (strcmp(name, names[op]) == 0) return (enum op)op;
    }
    fprintf(stderr, "there is no collective named %s\n", name);
    exit(2);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* Has rank 0 print the median, over batches, of the slowest rank's mean time for a call. */
static void measure(struct library library, enum op op, int rank, int ranks, long bytes) {
    long count = bytes / (long)sizeof(float);
    long others = op == ALL_TO_ALL ? count : op == ALL_REDUCE || op == BROADCAST ? 0 : count / ranks;
    int calls = bytes <= 64 << 10 ? 60 : bytes <= 4 << 20 ? 20 : 3;
    struct call call = {op, (float *)malloc(bytes), (float *)malloc(others * sizeof(float)), count, count / ranks};
    double means[WARM_UP_BATCHES + TIMED_BATCHES], *timed = means + WARM_UP_BATCHES;
    for (int batch = 0; batch < WARM_UP_BATCHES + TIMED_BATCHES; batch++) {
        for (long index = 0; index < count; index++) call.whole[index] = (index + 7 * rank) % 61;
        for (long index = 0; index < others; index++) call.other[index] = (index + 7 * rank) % 61;
        library.barrier();
        double start = microseconds();
        for (int made = 0; made < calls; made++) library.run(call);
        means[batch] = (microseconds() - start) / calls;
        library.max(&means[batch]);
    }
    qsort(timed, TIMED_BATCHES, sizeof *timed, compare);
    if (rank == 0) printf("{\"bytes\":%ld,\"median_us\":%f}\n", bytes, timed[TIMED_BATCHES / 2]);
    free(call.whole);
    free(call.other);
}

#endif
