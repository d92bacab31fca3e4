// A C interface to Gloo. Every function catches all exceptions, and says why in `problem`.

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <cstdio>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <type_traits>

extern "C" {

struct Problem {
  char text[1024];
};

struct Bytes {
  uint8_t* start;
  size_t len;
};

struct Message {
  size_t peer;
  Bytes bytes;
};

// `get` blocks. What it gives stays valid until it is called again, and is null after a cancellation.
struct Store {
  void* state;
  void (*set)(void* state, const char* key, Bytes value);
  Bytes (*get)(void* state, const char* key);
};

struct Reduction {
  const void* state;
  size_t element_size;
  void (*fold)(const void* state, Bytes target, const uint8_t* left, const uint8_t* right);
};
}

namespace {

using Device = std::shared_ptr<gloo::transport::Device>;

// Calls have their own deadlines, and are ended by rankwise_gloo_interrupt.
constexpr std::chrono::hours kNoTimeout(24 * 365);
// Gloo's collectives use the prefixes from 1 up.
constexpr uint8_t kExchangePrefix = 0x7f;

template <typename Body>
bool guarded(Problem* problem, Body body) noexcept {
  try {
    body();
    return true;
  } catch (const std::exception& error) {
    std::snprintf(problem->text, sizeof problem->text, "%s", error.what());
  } catch (...) {
    std::snprintf(problem->text, sizeof problem->text, "an unknown exception");
  }
  return false;
}

class Board : public gloo::rendezvous::Store {
 public:
  explicit Board(::Store store) : store_(store) {}

  void set(const std::string& key, const std::vector<char>& value) override {
    auto* start = reinterpret_cast<uint8_t*>(const_cast<char*>(value.data()));
    store_.set(store_.state, key.c_str(), {start, value.size()});
  }

  std::vector<char> get(const std::string& key) override {
    Bytes value = store_.get(store_.state, key.c_str());
    if (value.start == nullptr) throw std::runtime_error("the call was cancelled");
    return {value.start, value.start + value.len};
  }

  void wait(const std::vector<std::string>& keys) override {
    for (const auto& key : keys) get(key);
  }

 private:
  ::Store store_;
};

// Lets another thread end the waits of Gloo's collectives, through the buffers that they wait on.
class Interruptible : public gloo::transport::Context {
 public:
  explicit Interruptible(std::shared_ptr<gloo::transport::Context> inner)
      : gloo::transport::Context(inner->rank, inner->size), inner_(std::move(inner)) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override { return inner_->getPair(peer); }

  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    return inner_->createPair(peer);
  }

  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void* start, size_t len) override {
    return std::make_unique<Buffer>(*this, inner_->createUnboundBuffer(start, len));
  }

  void interrupt() {
    std::lock_guard lock(lock_);
    is_interrupted_ = true;
    for (auto* buffer : live_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

 private:
  using Unbound = gloo::transport::UnboundBuffer;

  // The collectives ignore a wait that was aborted, so this one throws.
  class Buffer : public Unbound {
   public:
    Buffer(Interruptible& owner, std::unique_ptr<Unbound> inner)
        : Unbound(inner->ptr, inner->size), owner_(owner), inner_(std::move(inner)) {
      std::lock_guard lock(owner_.lock_);
      owner_.live_.insert(inner_.get());
    }

    ~Buffer() override {
      std::lock_guard lock(owner_.lock_);
      owner_.live_.erase(inner_.get());
    }

    bool waitRecv(int* peer, std::chrono::milliseconds timeout) override {
      return require(may_wait() && inner_->waitRecv(peer, timeout));
    }

    bool waitSend(int* peer, std::chrono::milliseconds timeout) override {
      return require(may_wait() && inner_->waitSend(peer, timeout));
    }

    void abortWaitRecv() override { inner_->abortWaitRecv(); }
    void abortWaitSend() override { inner_->abortWaitSend(); }

    void send(int peer, uint64_t slot, size_t offset, size_t len) override {
      inner_->send(peer, slot, offset, len);
    }

    void recv(int peer, uint64_t slot, size_t offset, size_t len) override {
      inner_->recv(peer, slot, offset, len);
    }

    void recv(std::vector<int> peers, uint64_t slot, size_t offset, size_t len) override {
      inner_->recv(std::move(peers), slot, offset, len);
    }

   private:
    bool may_wait() {
      std::lock_guard lock(owner_.lock_);
      return !owner_.is_interrupted_;
    }

    static bool require(bool has_ended) {
      return has_ended ? true : throw std::runtime_error("the call was cancelled");
    }

    Interruptible& owner_;
    std::unique_ptr<Unbound> inner_;
  };

  std::shared_ptr<gloo::transport::Context> inner_;
  std::mutex lock_;
  std::set<Unbound*> live_;
  bool is_interrupted_ = false;
};

// Older versions of Gloo take the store by reference, and newer ones share it.
template <typename Context>
void connect_through(Context& context, std::shared_ptr<Board> board, Device& device) {
  if constexpr (std::is_invocable_v<decltype(&Context::connectFullMesh), Context&, Board&, Device&>) {
    context.connectFullMesh(*board, device);
  } else {
    context.connectFullMesh(std::move(board), device);
  }
}

class Team : public gloo::rendezvous::Context {
 public:
  using gloo::rendezvous::Context::Context;

  void connect(Board board, Device device) {
    connect_through(*this, std::make_shared<Board>(std::move(board)), device);
    transportContext_ = transport = std::make_shared<Interruptible>(transportContext_);
  }

  std::shared_ptr<Interruptible> transport;
};

using Context = std::shared_ptr<Team>;

template <typename Element>
void set_output(gloo::AllreduceOptions& options, Bytes buffer) {
  options.setOutput(reinterpret_cast<Element*>(buffer.start), buffer.len / sizeof(Element));
}

}  // namespace

extern "C" {

Device* rankwise_gloo_device(const char* host, Problem* problem) noexcept {
  Device* device = nullptr;
  guarded(problem, [&] { device = new Device(gloo::transport::tcp::CreateDevice(host)); });
  return device;
}

void rankwise_gloo_drop_device(Device* device) noexcept { delete device; }

Context* rankwise_gloo_connect(const Device* device, int rank, int size, Store store,
                               int64_t patience_ms, Problem* problem) noexcept {
  Context* connected = nullptr;
  guarded(problem, [&] {
    auto context = std::make_shared<Team>(rank, size);
    context->setTimeout(std::chrono::milliseconds(patience_ms));
    context->connect(Board(store), *device);
    context->setTimeout(kNoTimeout);
    connected = new Context(context);
  });
  return connected;
}

void rankwise_gloo_drop_context(Context* context) noexcept { delete context; }

void rankwise_gloo_interrupt(const Context* context) noexcept { (*context)->transport->interrupt(); }

bool rankwise_gloo_all_reduce(const Context* context, Bytes buffer, Reduction reduction,
                              Problem* problem) noexcept {
  return guarded(problem, [&] {
    gloo::AllreduceOptions options(*context);
    switch (reduction.element_size) {
      case 1: set_output<uint8_t>(options, buffer); break;
      case 2: set_output<uint16_t>(options, buffer); break;
      case 4: set_output<uint32_t>(options, buffer); break;
      case 8: set_output<uint64_t>(options, buffer); break;
      default: throw std::invalid_argument("no such element size");
    }
    options.setReduceFunction([&](void* target, const void* left, const void* right, size_t count) {
      reduction.fold(reduction.state, {static_cast<uint8_t*>(target), count * reduction.element_size},
                     static_cast<const uint8_t*>(left), static_cast<const uint8_t*>(right));
    });
    gloo::allreduce(options);
  });
}

bool rankwise_gloo_broadcast(const Context* context, Bytes buffer, int root,
                             Problem* problem) noexcept {
  return guarded(problem, [&] {
    gloo::BroadcastOptions options(*context);
    options.setOutput(buffer.start, buffer.len);
    options.setRoot(root);
    gloo::broadcast(options);
  });
}

bool rankwise_gloo_all_gather(const Context* context, Bytes input, Bytes output,
                              Problem* problem) noexcept {
  return guarded(problem, [&] {
    gloo::AllgatherOptions options(*context);
    options.setInput(input.start, input.len);
    options.setOutput(output.start, output.len);
    gloo::allgather(options);
  });
}

bool rankwise_gloo_all_to_all(const Context* context, Bytes input, Bytes output,
                              Problem* problem) noexcept {
  return guarded(problem, [&] {
    gloo::AlltoallOptions options(*context);
    options.setInput(input.start, input.len);
    options.setOutput(output.start, output.len);
    gloo::alltoall(options);
  });
}

bool rankwise_gloo_barrier(const Context* context, Problem* problem) noexcept {
  return guarded(problem, [&] {
    gloo::BarrierOptions options(*context);
    gloo::barrier(options);
  });
}

// The first `receives` messages are received, and the others sent.
bool rankwise_gloo_exchange(const Context* context, const Message* messages, size_t count,
                            size_t receives, Problem* problem) noexcept {
  return guarded(problem, [&] {
    const uint64_t slot = gloo::Slot::build(kExchangePrefix, 0);
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> buffers;
    for (size_t i = 0; i < count; i++) {
      const auto& [peer, bytes] = messages[i];
      buffers.push_back((*context)->createUnboundBuffer(bytes.start, bytes.len));
      i < receives ? buffers[i]->recv(int(peer), slot) : buffers[i]->send(int(peer), slot);
    }
    const std::chrono::milliseconds timeout = kNoTimeout;
    for (size_t i = 0; i < count; i++) {
      i < receives ? buffers[i]->waitRecv(timeout) : buffers[i]->waitSend(timeout);
    }
  });
}
}
