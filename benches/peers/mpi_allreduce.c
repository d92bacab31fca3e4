/* Times MPI's all-reduce. Usage: mpirun -n RANKS mpi_allreduce BYTES... */
#include <mpi.h>

#include "method.h"

static void sum(float *values, long count) {
    MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void max(double *value) {
    MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int size = 1; size < argc; size++) {
        measure((struct library){sum, max, barrier}, rank, atol(argv[size]));
    }
    return MPI_Finalize();
}
