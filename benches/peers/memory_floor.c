/* The least that an all-reduce of two ranks can take beyond the cache: two bound threads that share
 * their buffers each sum one half, so every byte is read once and written once.
 * Usage: memory_floor BYTES... */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>

#include "method.h"

static pthread_barrier_t meeting;
static float *buffers[2];
static double times[2];
static char **sizes;
static _Thread_local int rank;

static void barrier(void) { pthread_barrier_wait(&meeting); }

static void run(struct call call) {
    buffers[rank] = call.whole;
    barrier();
    float *restrict own = buffers[rank] + rank * call.part, *restrict other = buffers[1 - rank] + rank * call.part;
    for (long index = 0; index < call.part; index++) own[index] = other[index] = own[index] + other[index];
    barrier();
}

static void max(double *value) {
    times[rank] = *value;
    barrier();
    *value = times[times[1] > times[0]];
    barrier();
}

static void *measure_all(void *is_second) {
    cpu_set_t allowed, own;
    rank = is_second != NULL;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &own);
    }
    sched_setaffinity(0, sizeof own, &own);
    for (char **size = sizes; *size; size++) {
        measure((struct library){run, max, barrier}, op_named("all-reduce"), rank, 2, atol(*size));
    }
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t second;
    sizes = argv + (argc > 0);
    pthread_barrier_init(&meeting, NULL, 2);
    pthread_create(&second, NULL, measure_all, &second);
    measure_all(NULL);
    return pthread_join(second, NULL);
}
