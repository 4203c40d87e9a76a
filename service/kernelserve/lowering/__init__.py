"""From a graph and its sizes to a plan of native kernels."""
