#!/usr/bin/env bash
# Runs the example service as three processes on loopback. It must idle past its time-out, answer
# concurrent requests, go on when its leader is killed, and serve metrics that promtool accepts.
#
# Usage: scripts/web_service.sh, after `cargo build --example web_service`. It needs curl and promtool.
set -euo pipefail
cd "$(dirname "$0")/.."

program=${CARGO_TARGET_DIR:-target}/debug/examples/web_service
folder=$(mktemp -d)
pids=()

clean_up() {
    kill -KILL "${pids[@]}" 2>/dev/null || true
    tail -n +1 "$folder"/*.log
    rm -rf "$folder"
}
trap clean_up EXIT

get() {
    local url
    url=$(grep -o 'http://.*' "$folder/$1.log") && curl -fsS --noproxy '*' --max-time 20 "$url$2"
}

# Asks until the answer has the text.
expect() {
    for _ in $(seq 200); do
        if [[ $(get "$1" "$2" 2>/dev/null) == *"$3"* ]]; then return; fi
        sleep 0.1
    done
    echo "rank $1 never answered $2 with $3" >&2
    return 1
}

ask_many_at_once() {
    local askers=()
    for pair in rank:3 every:2 hang:1 zebra:0 rank:3 every:2 hang:1 zebra:0; do
        [[ $(get "$1" "/count/${pair%:*}") == *"\"count\":${pair#*:}"* ]] &
        askers+=($!)
    done
    for asker in "${askers[@]}"; do wait "$asker"; done
}

sed 's/:8080"/:0"/' examples/web_service/service.toml >"$folder/service.toml"
export RANKWISE_JOB=web-$$ RANKWISE_WORLD_SIZE=3 RANKWISE_CLUSTER__TIMEOUT=2s
for rank in 0 1 2; do
    RANKWISE_RANK=$rank "$program" "$folder/service.toml" >"$folder/$rank.log" 2>&1 &
    pids+=($!)
done

expect 0 /health '"ranks":[0,1,2]'
sleep 3 # Idling for longer than the time-out is what is tested here.
ask_many_at_once 0
metrics=$(get 0 /metrics)
promtool check metrics <<<"$metrics"
grep -qF 'rankwise_call_failures_total{rank="2",group="world",kind="broadcast"} 0' <<<"$metrics"

kill -KILL "${pids[0]}"
expect 1 /health '"ranks":[1,2]'
ask_many_at_once 1
expect 1 /metrics 'rankwise_rank_up{rank="0"} 0'
get 1 /metrics | promtool check metrics
echo "the service outlived its leader"
