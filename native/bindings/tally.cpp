// The sums behind an operator's meter. They are kept here because a chunk of megabytes empties the caches, after which
// the same arithmetic in Python takes a few per cent of a fast pipeline's time.
#include <time.h>

#include <algorithm>
#include <vector>

#include "common.h"

namespace stoker {
namespace {

// Reading a thread's CPU clock is a system call. For this long after one, the thread is taken to have been running.
constexpr double kFreshSeconds = 100e-6;

double in_seconds(std::chrono::steady_clock::duration time) { return std::chrono::duration<double>(time).count(); }
double now() { return in_seconds(std::chrono::steady_clock::now().time_since_epoch()); }

struct Clocks {
  double seconds = 0, cpu_seconds = 0, gil_seconds = 0;
};

struct Thread {
  const unsigned long id = PyThread_get_thread_native_id();
  Clocks claimed;  // by meters, or as a wait for input
  double read_at = 0, read_cpu = 0, given_cpu = 0;

  double cpu_seconds(double at) {
    if (at - read_at > kFreshSeconds) {
      timespec time;
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
      const double cpu = time.tv_sec + 1e-9 * time.tv_nsec;
      if (cpu < read_cpu) given_cpu = 0;  // A fork starts the clock again.
      read_at = at, read_cpu = cpu;
    }
    return given_cpu = std::max(given_cpu, read_cpu + (at - read_at));
  }

  // Net of what has been claimed, so that a meter leaves out those that run inside it.
  Clocks unclaimed(double at) {
    return {at - claimed.seconds, cpu_seconds(at) - claimed.cpu_seconds, in_seconds(gil_wait) - claimed.gil_seconds};
  }
};

thread_local Thread thread;

struct Tally {
  struct Span {
    double start, end;
    unsigned long thread;
    size_t rows;
  };

  explicit Tally(size_t most_spans) : most_spans(std::max<size_t>(most_spans, 1)) {}

  double claim(const Clocks& start, int64_t chunk_rows, size_t chunk_failures) {
    Thread& own = thread;
    const double at = now();
    const Clocks end = own.unclaimed(at);
    const Clocks cost{end.seconds - start.seconds, end.cpu_seconds - start.cpu_seconds,
                      end.gil_seconds - start.gil_seconds};
    for (Clocks* sum : {&own.claimed, &spent}) {
      sum->seconds += cost.seconds, sum->cpu_seconds += cost.cpu_seconds, sum->gil_seconds += cost.gil_seconds;
    }
    if (chunk_rows >= 0) {
      if (spans.size() < most_spans) spans.emplace_back();
      spans[chunks++ % most_spans] = {at - cost.seconds, at, own.id, size_t(chunk_rows)};
      rows += chunk_rows, failures += chunk_failures;
    }
    return cost.seconds - cost.cpu_seconds - cost.gil_seconds;
  }

  nb::list latest(double origin) const {
    // Making Python objects can run a finaliser, and so another thread's `claim`.
    const std::vector<Span> kept = spans;
    const double shift = origin - now();
    nb::list found;
    for (const Span& span : kept) found.append(nb::make_tuple(span.start + shift, span.end + shift, span.thread, span.rows));
    return found;
  }

  const size_t most_spans;
  size_t chunks = 0, rows = 0, failures = 0;
  Clocks spent;
  std::vector<Span> spans;
};

}  // namespace

void bind_tally(nb::module_& module) {
  nb::class_<Clocks>(module, "Clocks");
  module.def("thread_seconds", [] { return thread.cpu_seconds(now()); });
  module.def("unclaimed", [] { return thread.unclaimed(now()); });
  module.def("claim_wait", [](double seconds) { thread.claimed.seconds += seconds; });
  nb::class_<Tally>(module, "Tally")
      .def(nb::init<size_t>())
      .def("claim", &Tally::claim)
      .def("spans", &Tally::latest)
      .def("totals", [](const Tally& tally) {
        const Clocks& spent = tally.spent;
        return nb::make_tuple(tally.chunks, tally.rows, tally.failures, spent.seconds, spent.cpu_seconds, spent.gil_seconds);
      });
}

}  // namespace stoker
