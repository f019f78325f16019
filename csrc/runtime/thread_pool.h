// Runs the tasks of one loop on several threads.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

namespace forerun {

// Each thread works through a contiguous share, so that its reads stream, and then helps with
// the others'. No loop waits for a thread that has not joined it: a busy machine slows a pass
// but does not stall it. One caller at a time. In a forked child, the first loop starts new workers.
class ThreadPool {
 public:
  // With `spin`, workers busy-wait between loops. Without, they sleep at once and leave the cores to other libraries.
  explicit ThreadPool(int threads, bool spin = true);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for every task below `count`. The body must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    dispatch(count, &body,
             [](const void* context, int task, int thread) { (*static_cast<const Body*>(context))(task, thread); });
  }

 private:
  using Call = void (*)(const void* context, int task, int thread);

  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
    std::atomic<bool> joined{false};  // its thread is within a loop. One shared count would serialise them all
  };

  void dispatch(int count, const void* context, Call call);
  void work(int thread);
  void serve(int thread);
  void start();
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  unsigned started_at_depth_ = 0;  // the fork_depth of the process that has the workers
  bool spin_;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<unsigned> epoch_{0};  // odd while a loop is open
};

}  // namespace forerun
