#include "core/affinity.h"

#include <pthread.h>
#include <sched.h>

#include <utility>

namespace kernelserve {
namespace {

thread_local bool wants_own_cpu = false;

}  // namespace

void keep_workers_away() { wants_own_cpu = true; }

// This is only advice, so a failure is ignored.
void Affinity::follow_leader() {
#ifdef __linux__
  const int cpu = wants_own_cpu ? sched_getcpu() : -1;
  if (std::exchange(avoided_cpu_, cpu) == cpu) return;
  // Read each time, since a container's CPUs can be changed while it runs.
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return;
  const bool confines = cpu >= 0 && CPU_COUNT(&cpus) == static_cast<int>(workers_.size()) + 1;
  if (!std::exchange(confined_, confines) && !confines) return;
  if (confines) CPU_CLR(cpu, &cpus);
  for (const auto worker : workers_) pthread_setaffinity_np(worker, sizeof cpus, &cpus);
#endif
}

}  // namespace kernelserve
