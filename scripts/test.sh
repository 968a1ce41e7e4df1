#!/usr/bin/env bash
# Run the tests: kernels on the GPU if there is one, and in Triton's interpreter otherwise. Arguments go to pytest,
# which tests/conftest.py gives two more: --quick and --all-targets.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

unset PYTHONDONTWRITEBYTECODE # or each worker and each new Python would compile the package and the tests again
export OMP_NUM_THREADS=1      # each core has a worker already, and NumPy's idle threads would spin
# The interpreter frees large arrays all the time. Have malloc keep their pages, which cost a fault each to get back.
export MALLOC_MMAP_THRESHOLD_=$((32 << 20)) MALLOC_TRIM_THRESHOLD_=$((256 << 20))
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1 # huge pages, since page faults are slow in a virtual machine
exec python -m pytest --numprocesses auto --maxprocesses 12 --dist worksteal "$@"
