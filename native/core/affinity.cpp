#include "core/affinity.h"

#include <pthread.h>
#include <sched.h>

#include <utility>

namespace kernelserve {

// This is only advice, so a failure is ignored.
void Affinity::follow_leader([[maybe_unused]] bool keeps_away) {
#ifdef __linux__
  const int cpu = keeps_away ? sched_getcpu() : -1;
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
