/* Times one of MPI's collectives. Usage: mpirun -n RANKS mpi_driver OP BYTES... */
#include <mpi.h>

#include "method.h"

static void run(struct call call) {
    int count = (int)call.count, part = (int)call.part;
    switch (call.op) {
    case BROADCAST:
        MPI_Bcast(call.whole, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
        break;
    case ALL_GATHER:
        MPI_Allgather(call.other, part, MPI_FLOAT, call.whole, part, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(call.whole, call.other, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case ALL_TO_ALL:
        MPI_Alltoall(call.whole, part, MPI_FLOAT, call.other, part, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    default:
        MPI_Allreduce(MPI_IN_PLACE, call.whole, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
}

static void max(double *value) {
    MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int size = 2; size < argc; size++) {
        measure((struct library){run, max, barrier}, op_named(argv[1]), rank, ranks, atol(argv[size]));
    }
    return MPI_Finalize();
}
