// What threads have been doing, read without letting go of the GIL.
#include "common.h"
#include "linux.h"

namespace stoker {
namespace {

// The calls of each thread from the innermost out to `base`, or None for one that is not within it.
// Before Python 3.11.9, a collection that starts inside `sys._current_frames` can deadlock. Here none can start, and
// no other thread can see that the collector was off.
nb::list stacks_of(nb::list threads, nb::handle base) {
  struct Uncollected {
    const bool was_on = PyGC_Disable();
    ~Uncollected() {
      if (was_on) PyGC_Enable();
    }
  } uncollected;
  const nb::object frames = nb::module_::import_("sys").attr("_current_frames")();
  nb::list stacks;
  for (nb::handle thread : threads) {
    nb::list calls;
    nb::object frame = frames.attr("get")(thread);
    for (; !frame.is_none(); frame = frame.attr("f_back")) {
      const nb::object code = frame.attr("f_code"), line = frame.attr("f_lineno");
      if (code.is(base)) break;
      calls.append(nb::make_tuple(code.attr("co_filename"), line.is_none() ? nb::int_(0) : line, code.attr("co_name")));
    }
    stacks.append(frame.is_none() ? frame : calls);
  }
  return stacks;
}

}  // namespace

void bind_threads(nb::module_& module) {
  module.def("core_wait_seconds", core_wait_seconds);
  module.def("stacks_of", stacks_of);
}

}  // namespace stoker
