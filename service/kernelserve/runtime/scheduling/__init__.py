"""Who runs when and where: the queue, lanes, dynamic batching and preemption."""
