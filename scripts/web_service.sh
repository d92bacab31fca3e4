#!/usr/bin/env bash
# Runs the example service as processes on loopback. While eight clients search, rank 0 is killed and replaced, the
# job grows by one, and all but one rank leave. Every answer must be right, and promtool must accept the metrics.
#
# Usage: scripts/web_service.sh, after `cargo build --example web_service`. It needs curl and promtool.
set -euo pipefail
cd "$(dirname "$0")/.."

program=${CARGO_TARGET_DIR:-target}/debug/examples/web_service
folder=$(mktemp -d)
pids=()
clients=()

clean_up() {
    (($? == 0)) || tail -n 20 "$folder"/*.log
    { kill -KILL "${pids[@]}" "${clients[@]}" || true; wait; } 2>/dev/null
    rm -rf "$folder"
}
trap clean_up EXIT

start() {
    "$program" 127.0.0.1:0 "${@:2}" >"$folder/$1.log" 2>&1 &
    pids+=($!)
}

ask() {
    local url
    url=$(grep -o 'http://.*' "$folder/$1.log") && curl -fsS --noproxy '*' --max-time 20 "$url$2" "${@:3}"
}

dialed_at() {
    sed -n 's/.* is dialed at \([^ ]*\) .*/\1/p' "$folder/$1.log"
}

# Waits until a rank names these members, and each client has had more answers since.
expect() {
    for _ in $(seq 200); do
        if [[ $(ask "$1" /health 2>/dev/null) == "$2" ]]; then
            rm -f "$folder"/answered.*
            for _ in $(seq 200); do
                if (($(find "$folder" -name 'answered.*' | wc -l) == 8)); then return; fi
                sleep 0.1
            done
        fi
        sleep 0.1
    done
    echo "rank $1 never served with the members $2" >&2
    return 1
}

# A process that is gone or leaving gives no answer, so a client asks each in turn.
client() {
    while :; do
        for rank in 0 1 2 3 4; do
            if answer=$(ask $rank "/search/$2" 2>/dev/null); then
                [[ $answer == "$3" ]] || echo "rank $rank found $answer for $2" >>"$folder/wrong.log"
                touch "$folder/answered.$1"
            fi
        done
    done
}

export RANKWISE_CLUSTER__TOKEN=web-$$ RANKWISE_JOB=web-$$ RANKWISE_WORLD_SIZE=3
for rank in 0 1 2; do RANKWISE_RANK=$rank start $rank; done
for pair in "rank:[0,1,2,4]" "may:[1,3,4,5]" "hang:[3]" "zebra:[]" "every:[0,2,5]" "a:[1,4]" "sum:[2]" "join:[4]"; do
    client ${#clients[@]} "${pair%:*}" "${pair#*:}" &
    clients+=($!)
done
expect 0 '[0,1,2]'
ask 0 /metrics | promtool check metrics

{ kill -KILL "${pids[0]}"; wait "${pids[0]}" || true; } 2>/dev/null
expect 1 '[1,2]'
start 3 cluster.join="['$(dialed_at 0)', '$(dialed_at 2)']"
expect 3 '[1,2,3]'
start 4 cluster.join="$(dialed_at 3)"
expect 4 '[1,2,3,4]'
ask 4 /metrics | promtool check metrics

members=1,2,3,4
for rank in 1 2 3; do
    ask $rank /leave -X POST >/dev/null
    wait "${pids[rank]}"
    members=${members#*,}
    expect 4 "[$members]"
done
[[ ! -e $folder/wrong.log ]]
echo "every answer was right"
