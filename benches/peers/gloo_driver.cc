// Times one of Gloo's collectives on loopback. `rankwise run` only starts and binds the processes.
// Usage: rankwise run -n RANKS -- gloo_driver EMPTY_FOLDER OP BYTES...
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include "method.h"

static std::shared_ptr<gloo::rendezvous::Context> context;
// Gloo's only reduce-scatter works in place, on buffers that it is made for in the first warm-up call.
static std::unique_ptr<gloo::Algorithm> reduce_scatter;

template <typename T>
static void all_reduce(T *values, long count, void (*combine)(void *, const void *, const void *, size_t)) {
    gloo::AllreduceOptions options(context);
    options.setOutput(values, count);
    options.setReduceFunction(combine);
    gloo::allreduce(options);
}

static void run(call call) {
    if (call.op == BROADCAST) {
        gloo::BroadcastOptions options(context);
        options.setOutput(call.whole, call.count);
        options.setRoot(0);
        gloo::broadcast(options);
    } else if (call.op == ALL_GATHER) {
        gloo::AllgatherOptions options(context);
        options.setInput(call.other, call.part);
        options.setOutput(call.whole, call.count);
        gloo::allgather(options);
    } else if (call.op == ALL_TO_ALL) {
        gloo::AlltoallOptions options(context);
        options.setInput(call.whole, call.count);
        options.setOutput(call.other, call.count);
        gloo::alltoall(options);
    } else if (call.op == REDUCE_SCATTER) {
        if (!reduce_scatter) {
            reduce_scatter = std::make_unique<gloo::ReduceScatterHalvingDoubling<float>>(
                context, std::vector<float *>{call.whole}, call.count, std::vector<int>(context->size, call.part));
        }
        reduce_scatter->run();
    } else {
        all_reduce(call.whole, call.count, gloo::sum<float>);
    }
}

static void max(double *value) { all_reduce(value, 1, gloo::max<double>); }

static void barrier() {
    double nothing = 0;
    max(&nothing);
}

int main(int argc, char **argv) {
    int rank = atoi(getenv("RANKWISE_RANK")), ranks = atoi(getenv("RANKWISE_WORLD_SIZE"));
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    gloo::rendezvous::FileStore store(argv[1]);
    context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
    context->connectFullMesh(store, device);
    for (int size = 3; size < argc; size++) {
        measure({run, max, barrier}, op_named(argv[2]), rank, ranks, atol(argv[size]));
        barrier();
        reduce_scatter.reset();
    }
    context.reset();
}
