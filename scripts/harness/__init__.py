"""The parts of the scripts: of the benchmarks, the kernel audit, and the checks against other libraries."""
