#!/usr/bin/env bash
# Trains under torchrun, with one rank per GPU. Arguments go to `hybrid-grpo train`.
# On several nodes, run it on each with NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT set.
# Unlike torchrun alone, it gives a save all the time that it needs, and exits with the ranks' own status.
set -uo pipefail

if [ "${NNODES:-1}" -gt 1 ]; then
    rendezvous=(--nnodes "$NNODES" --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" --master-port "${MASTER_PORT:?}")
else
    rendezvous=(--standalone --local-addr 127.0.0.1) # takes a free port, so jobs can share a node
fi

scratch=$(mktemp -d) || exit
trap 'rm -r "$scratch"' EXIT
export HYBRID_GRPO_STOP_FILE=${HYBRID_GRPO_STOP_FILE:-$scratch/stop} HYBRID_GRPO_STATUS_FILE=$scratch/status
: >"$HYBRID_GRPO_STATUS_FILE"

interrupted() {
    touch "$HYBRID_GRPO_STOP_FILE"
    trap 'echo 130 >"$HYBRID_GRPO_STATUS_FILE"; kill -HUP $pid' INT
    echo "Saving the last finished step. Ctrl-C again ends the run now, without saving." >&2
}
trap 'touch "$HYBRID_GRPO_STOP_FILE"' TERM USR1
trap interrupted INT

# torchrun takes any signal as an order to shut down, so make it ignore the signals that ask for a save.
(
    trap '' INT TERM USR1
    exec torchrun "${rendezvous[@]}" --nproc-per-node "${NPROC_PER_NODE:-gpu}" --signals-to-handle SIGHUP,SIGQUIT \
        -m hybrid_grpo train "$@"
) &
pid=$!
while kill -0 $pid 2>/dev/null; do wait $pid; done # each signal interrupts the wait
wait $pid
status=$?
recorded=$(sort -n "$HYBRID_GRPO_STATUS_FILE" | head -n 1)
status=${recorded:-$status}
if ((status == 0)) && [ -e "$HYBRID_GRPO_STATUS_FILE.running" ]; then
    echo "The ranks exited with status 0 before they had finished. Look for a call of exit() in the rewards, tools and plugins." >&2
    status=1
fi
exit "$status"
