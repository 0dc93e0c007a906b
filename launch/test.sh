#!/usr/bin/env bash
# Installs hybrid-grpo and runs its tests. Arguments go to pytest; --quick leaves out the slow tests.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"
exec pytest -n 2 --dist loadfile --no-loadscope-reorder "$@"
