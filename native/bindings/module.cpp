// stoker._native. Its Python signatures are in src/stoker/_native.pyi.
#include <thread>

#include "common.h"

namespace {

// For the last moments of the process: another thread that would abort it sleeps until it has ended.
void park_instead_of_aborting() {
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler previous = std::set_terminate([] {
    while (std::this_thread::get_id() != exiting) pause();
    previous();
  });
}

}  // namespace

NB_MODULE(_native, module) {
  // Batches may outlive the module, in daemon threads and in globals. That is no leak worth a warning.
  nb::set_leak_warnings(false);
  module.def("park_instead_of_aborting", park_instead_of_aborting);
  stoker::bind_memory(module);
  stoker::bind_meshes(module);
  stoker::bind_order(module);
  stoker::bind_tfrecord(module);
}
