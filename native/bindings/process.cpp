// What must happen to the process while Python cannot act: as it exits, or while it is stuck in a user's code.
#include <poll.h>
#include <signal.h>

#include <thread>

#include "common.h"

namespace stoker {
namespace {

// For the last moments of the process: another thread that would abort it sleeps until it has ended.
void park_instead_of_aborting() {
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler previous = std::set_terminate([] {
    while (std::this_thread::get_id() != exiting) pause();
    previous();
  });
}

// Kills this process's group once `link` is closed, or the parent has gone and a forked child of it holds the link.
// PR_SET_PDEATHSIG would not do: it fires when the thread that started this process ends.
void exit_with_parent(pid_t parent, int link) {
  std::thread([=] {
    pollfd watched{link, 0, 0};
    while (getppid() == parent && poll(&watched, 1, 250) <= 0) continue;
    kill(getpgrp() == getpid() ? 0 : getpid(), SIGKILL);
  }).detach();
}

}  // namespace

void bind_process(nb::module_& module) {
  module.def("park_instead_of_aborting", park_instead_of_aborting);
  module.def("exit_with_parent", exit_with_parent);
  module.def("gil_wait_seconds", [] { return std::chrono::duration<double>(gil_wait).count(); });
}

}  // namespace stoker
