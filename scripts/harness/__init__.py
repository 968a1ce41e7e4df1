"""What the scripts share: the kernel audit's parts and the benchmarks' parts."""
