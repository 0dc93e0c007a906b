#!/usr/bin/env bash
# Trains on one or many nodes. Before the time limit, or on preemption, it saves, requeues itself and resumes.
#
#   sbatch --nodes 4 --time 4:00:00 launch/train.sbatch --model ... --output_dir /shared/run
#
# Arguments go to `hybrid-grpo train`, and sbatch's own options override those below. These variables are optional:
#   CONTAINER_IMAGE, CONTAINER_MOUNTS   a pyxis image, and what it mounts besides the working folder, --output_dir,
#                                       Hugging Face's cache and TMPDIR
#   LAUNCHER                            srun (a task per GPU; the default) or torchrun (a task per node)
#   MAX_CRASHES                         how often a crash requeues (3)
#   PYTHON                              the interpreter that has hybrid-grpo (python)
#
#SBATCH --job-name=hybrid-grpo
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must come at least an update and a save before the limit.
#SBATCH --signal=B:USR1@1200
set -uo pipefail
MISTAKE=2 STOPPED=75
warned=
trap 'warned=1' USR1 # until there is a stop file to make

say() { echo "train.sbatch: $*" >&2; }
refuse() { say "$*" && exit $MISTAKE; }
# The folder is no part of the pattern, since its name may have brackets or stars.
list() { (cd "$1" 2>/dev/null && compgen -G "$2"); }
checkpoints() { list "$output_dir" 'checkpoint-*'; }
expand_home() { if [[ $1 == \~ || $1 == \~/* ]]; then printf %s "$HOME${1:1}"; else printf %s "$1"; fi; }
job() { squeue --noheader --jobs "$SLURM_JOB_ID" --format "$1"; }

[ -n "${SLURM_JOB_ID:-}" ] || refuse "Submit this script with sbatch."
max_crashes=${MAX_CRASHES:-3}
[[ $max_crashes =~ ^(0|[1-9][0-9]*)$ ]] || refuse "MAX_CRASHES=$max_crashes can't be used. Set it to a whole number."

flags=("$@") without_resume=() output_dir='' config=/dev/null
while (($#)); do
    case $1 in
    --output[-_]dir=* | --config=* | --resume[-_]from[-_]checkpoint=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --resume[-_]from[-_]checkpoint) set -- "${@:3}" && continue ;;
    --output[-_]dir) output_dir=${2:-} ;;
    --config) config=${2:-} ;;
    esac
    without_resume+=("$1")
    shift
done

[[ -n $output_dir && $output_dir != --* ]] || refuse "Give --output_dir after the script's name, on a file system that all nodes share."
output_dir=$(realpath --canonicalize-missing --no-symlinks -- "$(expand_home "$output_dir")")
attempt=${SLURM_RESTART_COUNT:-0}
saved_before=$(checkpoints)

state=$output_dir/.slurm/$SLURM_JOB_ID
export HYBRID_GRPO_STOP_FILE=$state/stop-$attempt HYBRID_GRPO_STATUS_FILE=$state/status-$attempt
{ mkdir -p "$state" && : >"$HYBRID_GRPO_STATUS_FILE"; } || refuse "--output_dir $output_dir can't be written."

# A checkpoint that the user named is where the job begins. Once the job has saved, it resumes from its own checkpoints.
[ -e "$state/first-found" ] || echo "$saved_before" >"$state/first-found"
[ "$(<"$state/first-found")" = "$saved_before" ] || flags=("${without_resume[@]}" --resume_from_checkpoint auto)

# Flags override the --config file, so a default is added only where neither gives a value. args.json has nulls.
default() {
    local word name=${1//_/[-_]}
    for word in "${flags[@]}"; do [[ $word =~ ^--$name(=|$) ]] && return; done
    grep -qsP "^[^#]*\b${name}[\"']? *: *+(?!(null|~)?\s*([,}#]|$))" -- "$(expand_home "$config")" || flags+=("--$1" "$2")
}
default resume_from_checkpoint auto
default save_minutes 60 # a lost node, or preemption with no grace time, gives no chance to save

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$first_node" | grep -oP 'NodeAddr=\K\S+')}
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((10000 + (SLURM_JOB_ID + 1009 * attempt) % 10000))}
nodes=$SLURM_JOB_NUM_NODES ranks=$SLURM_NTASKS_PER_NODE cpus=$SLURM_CPUS_PER_TASK python=${PYTHON:-python}
if ((${SLURM_GPUS_ON_NODE:-0} > ranks)); then
    say "Only $ranks of each node's $SLURM_GPUS_ON_NODE GPUs will work. Give sbatch --ntasks-per-node to match."
fi

# A job that was submitted from an interactive shell inherits that step's terminal and binding, which srun would apply.
[ -z "${SLURM_STEP_ID:-}" ] || unset "${!SLURM_PTY_@}" "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" SLURM_DISTRIBUTION

# Whether CONTAINER_MOUNTS already puts something at this path in the container.
is_mounted() {
    local entries entry source target
    IFS=, read -ra entries <<<"${CONTAINER_MOUNTS:-}"
    for entry in "${entries[@]}"; do
        IFS=: read -r source target _ <<<"$entry"
        target=${target:-$source}
        [[ $1/ != "${target%/}"/* ]] || return 0
    done
    return 1
}

# Mounts a folder at its own path. pyxis and enroot split their list at these characters, so a folder whose name has one
# is mounted through the nearest parent that has none.
mount_folder() {
    local folder=$1
    while [[ $folder == *[,:[:space:]\\]* ]]; do folder=${folder%/*}; done
    [ -n "$folder" ] || refuse "$1 can't be mounted in the container. Use a path with no comma, colon, space or backslash."
    [ "$folder" = "$1" ] || say "Mounting $folder, since a mount can't be named $1."
    mounts+=$folder:$folder,
}

step=(srun --kill-on-bad-exit --export=ALL)
if [ -n "${CONTAINER_IMAGE:-}" ]; then
    # Without its caches, every start would download the model and compile again. The container may have another HOME.
    export HF_HOME=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
    caches=() mounts=
    for cache in "${TMPDIR:-/tmp}" "$HF_HOME" "${HF_HUB_CACHE:-}" "${HF_DATASETS_CACHE:-}"; do
        if [[ $cache == /* ]] && ! is_mounted "$cache"; then caches+=("$cache") && mount_folder "$cache"; fi
    done
    if ((${#caches[@]})); then
        srun --ntasks="$nodes" --ntasks-per-node=1 mkdir -p "${caches[@]}" ||
            say "Can't make ${caches[*]} on every node. Set HF_HOME and TMPDIR to folders that can be written."
    fi
    mount_folder "$PWD"
    mount_folder "$output_dir"
    mounts=${mounts%,}${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
    step+=(--container-image="$CONTAINER_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD")
fi
unset NPROC_PER_NODE NNODES # they would make each task a launcher
case ${LAUNCHER:-srun} in
srun) step+=(--cpus-per-task="$cpus" "$python") ;;
torchrun)
    # torchrun takes any signal as an order to shut down, so a shell turns SLURM's signals into the stop file.
    # shellcheck disable=SC2016
    task='trap "touch \"\$HYBRID_GRPO_STOP_FILE\"" TERM USR1
        (trap "" TERM USR1 && exec "$0" -m torch.distributed.run --node-rank "$SLURM_NODEID" "$@") &
        while kill -0 $! 2>/dev/null; do wait $!; done
        wait $!'
    step+=(--ntasks="$nodes" --ntasks-per-node=1 --cpus-per-task=$((cpus * ranks)) bash -c "$task" "$python"
        --nnodes "$nodes" --nproc-per-node "$ranks" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT"
        --signals-to-handle "SIGHUP,SIGQUIT")
    ;;
*) refuse "LAUNCHER=$LAUNCHER can't be used. Set it to srun or torchrun." ;;
esac

# A stop that saved nothing counts as a crash, or a job whose time limit is too short would be requeued forever.
requeue() {
    if [ "$1" != "a crash" ] && [ "$(checkpoints)" != "$saved_before" ]; then
        rm -f "$state"/crash-*
    else
        touch "$state/crash-$attempt" || { say "Not requeued after $1: the crash can't be counted." && return; }
    fi
    if (($(list "$state" 'crash-*' | wc -l) > max_crashes)); then
        say "Not requeued after $1: MAX_CRASHES=$max_crashes is used up."
    else
        say "Requeueing after $1."
        scontrol requeue "$SLURM_JOB_ID"
    fi
}

# SLURM is ending the job, and kills it soon. It requeues a preempted job itself, but not one that ran out of time.
terminated() {
    trap '' TERM
    touch "$HYBRID_GRPO_STOP_FILE"
    if [ "$(job %r)" = TimeLimit ]; then requeue "the time limit"; fi
}

# A file, unlike a signal, gets through torchrun and waits for ranks that have yet to start.
trap 'touch "$HYBRID_GRPO_STOP_FILE"' USR1
trap terminated TERM
[ -z "$warned" ] || touch "$HYBRID_GRPO_STOP_FILE"
"${step[@]}" -m hybrid_grpo train "${flags[@]}" &
pid=$!
while kill -0 $pid 2>/dev/null; do wait $pid; done # each signal interrupts the wait
wait $pid
status=$?
# A requeued job would start from scratch, or continue the run of another job that has the folder now.
[ -d "$state" ] || refuse "Not requeued: --output_dir $output_dir was deleted or moved while the job ran."
recorded=$(sort -n "$HYBRID_GRPO_STATUS_FILE" | head -n 1)
status=${recorded:-$status}
if ((status == 0)) && [ -e "$HYBRID_GRPO_STATUS_FILE.running" ]; then
    say "The ranks exited with status 0 before they had finished. Look for a call of exit() in the rewards, tools and plugins."
    status=1
fi

# A job that was cancelled is no longer RUNNING, and `scontrol requeue` would bring it back.
if ((status != 0 && status != MISTAKE)) && [ "$(job %T)" = RUNNING ]; then
    trap '' TERM
    if ((status == STOPPED)); then requeue "a stop"; else requeue "a crash"; fi
fi
exit "$status"
