#!/usr/bin/env bash
# Run the tests: kernels on the GPU if there is one, and in Triton's interpreter otherwise. Arguments go to pytest,
# which tests/conftest.py gives two more: --quick and --all-targets.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

unset PYTHONDONTWRITEBYTECODE # or each worker and each new Python would compile the package and the tests again
exec python -m pytest --numprocesses auto --maxprocesses 12 --dist worksteal "$@"
