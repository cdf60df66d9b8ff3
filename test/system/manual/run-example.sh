#!/usr/bin/env bash
# Usage: run-example.sh PROGRAM LINES [gpu]
#
# Runs an example as three ranks under mpirun, and checks its exit status and what it prints: LINES,
# once they are sorted and joined by |.
set -euo pipefail

[[ -z ${3:-} || $(nvidia-smi -L 2>/dev/null) == GPU* && ${CUDA_VISIBLE_DEVICES-all} != "" ]] ||
  { echo "skipped: this machine has no GPU"; exit 77; }
command -v mpirun >/dev/null || { echo "skipped: there is no mpirun"; exit 77; }
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 WIGWAG_TIMEOUT=60
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

# Two of Open MPI's launchers race to make the same session folder.
TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

# Launchers listen on every interface, so they get a network of their own where that is allowed.
isolated=(unshare --net sh -c 'ip link set lo up && exec "$@"' sh)
"${isolated[@]}" true 2>/dev/null || isolated=()

printed=$("${isolated[@]}" mpirun -np 3 "$1" | sort | paste -sd '|')
[[ $printed == "$2" ]] || { echo "expected \"$2\", but got \"$printed\""; exit 1; }
