#!/usr/bin/env bash
# Run the tests: kernels on the GPU if there is one, and in Triton's interpreter otherwise. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"

exec python -m pytest --numprocesses auto --maxprocesses 12 --dist worksteal "$@"
