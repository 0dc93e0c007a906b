#!/usr/bin/env bash
# Trains under torchrun, with one rank per GPU. Arguments go to `hybrid-grpo train`.
# On several nodes, run it on each with NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT set.
set -euo pipefail

if [ "${NNODES:-1}" -gt 1 ]; then
    rendezvous=(--nnodes "$NNODES" --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" --master-port "${MASTER_PORT:?}")
else
    rendezvous=(--standalone --local-addr 127.0.0.1) # takes a free port, so jobs can share a node
fi
exec torchrun "${rendezvous[@]}" --nproc-per-node "${NPROC_PER_NODE:-gpu}" -m hybrid_grpo train "$@"
