// Keeps a thread pool's workers off the CPU that their leader is on.
//
// When the thread pool is as large as the machine, Linux often wakes a worker beside its leader,
// and leaves the two to share a core for milliseconds while another core idles. So while a lane's
// own thread leads, the workers' affinity excludes its CPU. A job on the event loop lifts that
// again.
#pragma once

#include <thread>
#include <vector>

namespace kernelserve {

class Affinity {
 public:
  void add(std::thread& worker) { workers_.push_back(worker.native_handle()); }
  // For the leader, before each loop. It makes no system call unless the leader has moved.
  // `keeps_away` suits long jobs. Between short ones it would leave a caller on the same host no
  // core but the leader's, and cost more than it saves.
  void follow_leader(bool keeps_away);

 private:
  std::vector<std::thread::native_handle_type> workers_;
  int avoided_cpu_ = -1;
  bool confined_ = false;
};

}  // namespace kernelserve
