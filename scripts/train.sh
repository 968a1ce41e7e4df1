#!/usr/bin/env bash
# Train on every GPU, or on 2 CPU ranks. Arguments are Hydra overrides, such as recipe=bf16 steps=50.
set -euo pipefail
caller="$PWD"
source "$(dirname "$0")/venv.sh"
cd "$caller"

ranks="$(python -c 'import torch; print(torch.cuda.device_count() or 2)')"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
exec torchrun --nnodes 1 --nproc-per-node "$ranks" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
  --local-addr 127.0.0.1 -m moedist.train "$@"
