// Times Gloo's all-reduce on loopback. `rankwise run` only starts and binds the processes.
// Usage: rankwise run -n RANKS -- gloo_allreduce EMPTY_FOLDER BYTES...
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include "method.h"

static std::shared_ptr<gloo::rendezvous::Context> context;

template <typename T>
static void all_reduce(T *values, long count, void (*combine)(void *, const void *, const void *, size_t)) {
    gloo::AllreduceOptions options(context);
    options.setOutput(values, count);
    options.setReduceFunction(combine);
    gloo::allreduce(options);
}

static void sum(float *values, long count) { all_reduce(values, count, gloo::sum<float>); }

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
    for (int size = 2; size < argc; size++) measure({sum, max, barrier}, rank, atol(argv[size]));
    barrier();
    context.reset();
}
