// Stresses the thread pool, for ThreadSanitizer. With an argument it checks fork() instead.
// Prints the name of each check that passed. A hang ends in SIGALRM.
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <numeric>
#include <optional>

#include "tests/expect.h"
#include "tests/fixture.h"

namespace forerun::scalar {
extern const Kernels kernels;
}

namespace {

using namespace forerun;

constexpr int kHangSeconds = 300;

// The data is not atomic and dies with its loop, so TSan reports a task that is not ordered with the caller.
void run_loops(ThreadPool& pool, int loops) {
  std::minstd_rand random(loops);
  for (int loop = 0; loop < loops; ++loop) {
    int count = random() % (4 * pool.size());
    std::vector<int> by_task(count, loop), by_thread(pool.size());
    pool.run(count, [&](int task, int thread) {
      ++by_task[task], ++by_thread[thread];
      if (task == 0 && loop % 16 == 0) std::this_thread::yield();  // lets workers in even on one core
    });
    EXPECT(std::ranges::count(by_task, loop + 1) == count);
    EXPECT(std::reduce(by_thread.begin(), by_thread.end()) == count);
  }
}

// Each task waits for all the others, so this returns only if every worker takes part. Thread 0 calls `meanwhile`
// while they are all inside the loop.
void meet(ThreadPool& pool, const std::function<void()>& meanwhile = [] {}) {
  std::atomic<int> arrived = 0;
  std::vector<int> left(pool.size());
  pool.run(pool.size(), [&](int, int thread) {
    auto wait_for = [&](int count) {
      while (arrived < count) std::this_thread::sleep_for(std::chrono::microseconds(50));
    };
    ++arrived, wait_for(pool.size());
    if (thread == 0) meanwhile(), ++arrived;
    wait_for(pool.size() + 1);
    ++left[thread];
  });
  EXPECT(std::ranges::count(left, 1) == pool.size());
}

void check(const char* name, void (*body)(int threads, bool spin)) {
  alarm(kHangSeconds);
  for (int threads : {2, 3, 9})
    for (bool spin : {true, false}) body(threads, spin);
  std::puts(name);
}

void loops(int threads, bool spin) {
  ThreadPool pool(threads, spin);
  run_loops(pool, 2000);
}

// Pauses on both sides of the time for which workers spin.
void wakes(int threads, bool spin) {
  ThreadPool pool(threads, spin);
  for (int round = 0; round < 24; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(round % 6));
    meet(pool);
  }
}

void lifetimes(int threads, bool spin) {
  for (int round = 0; round < 30; ++round) {
    ThreadPool pool(threads, spin);
    run_loops(pool, round % 3);
  }
}

void model(int threads, bool spin) {
  auto fixture = [] { return Fixture(scalar::kernels, Format::q8); };
  static const Floats expected = fixture().run_model(1, CacheType::f16);
  if (threads == 3 && spin) EXPECT(fixture().run_model(threads, CacheType::f16) == expected);
  CacheType type = spin ? CacheType::f16 : CacheType::q8;
  EXPECT(fixture().run_long_context(threads, type) == fixture().run_long_context(1, type));
}

void in_child(const std::function<void()>& body) {
  pid_t child = fork();
  if (child == 0) alarm(kHangSeconds / 5), body(), _exit(0);
  int status = -1;
  EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

void fork_idle(int threads, bool spin) {
  std::optional<ThreadPool> pool(std::in_place, threads, spin);
  meet(*pool);
  in_child([&] { pool.reset(); });
  in_child([&] {
    meet(*pool);
    in_child([&] { meet(*pool); });
    pool.reset();
  });
  meet(*pool);
}

void fork_busy(int threads, bool spin) {
  ThreadPool pool(threads, spin);
  meet(pool, [&] { in_child([&] { meet(pool), run_loops(pool, 50); }); });
}

}  // namespace

int main(int arguments, char**) {
  if (arguments > 1)
    check("idle", fork_idle), check("busy", fork_busy);
  else
    check("loops", loops), check("wakes", wakes), check("lifetimes", lifetimes), check("model", model);
}
