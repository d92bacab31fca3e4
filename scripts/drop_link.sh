#!/usr/bin/env bash
# Runs two ranks on two hosts, which are network namespaces, and has nftables silently drop one data
# connection while the heartbeats go on. Both must name the link. It needs root, ip, ss and nft.
#
# Usage: scripts/drop_link.sh, after `cargo build --example survive`
set -euo pipefail
cd "$(dirname "$0")/.."

program=${CARGO_TARGET_DIR:-target}/debug/examples/survive
prefix=rankwise$$
logs=$(mktemp -d)
pids=()

clean_up() {
    kill "${pids[@]}" 2>/dev/null || true
    for rank in 0 1; do ip netns delete "$prefix-$rank" 2>/dev/null || true; done
    tail -n +1 "$logs"/*.log
    rm -rf "$logs"
}
trap clean_up EXIT

for rank in 0 1; do ip netns add "$prefix-$rank"; done
ip -n "$prefix-0" link add eth0 type veth peer name eth0 netns "$prefix-1"
export WORLD_SIZE=2 MASTER_ADDR=10.99.0.1 MASTER_PORT=29500 RANKWISE_CLUSTER__BACKEND=tcp
export RANKWISE_CLUSTER__HEARTBEAT_TIMEOUT=3s RANKWISE_CLUSTER__TIMEOUT=none
RANKWISE_CLUSTER__TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export RANKWISE_CLUSTER__TOKEN
for rank in 0 1; do
    ip -n "$prefix-$rank" address add "10.99.0.$((rank + 1))/24" dev eth0
    for device in lo eth0; do ip -n "$prefix-$rank" link set "$device" up; done
    RANK=$rank ip netns exec "$prefix-$rank" timeout 60 "$program" >"$logs/$rank.log" 2>&1 &
    pids[rank]=$!
done

# The data connection is the one on which rank 0 has first sent 4 KB.
busiest() {
    ip netns exec "$prefix-0" ss -tinHO state established |
        awk 'match($0, /bytes_sent:[0-9]+/) && substr($0, RSTART + 11, RLENGTH - 11) + 0 > 4000 {
            sub(/.*:/, "", $3); print $3; exit }'
}
for _ in {1..300}; do
    port=$(busiest)
    if [ -n "$port" ]; then break; fi
    sleep 0.1
done
ip netns exec "$prefix-1" nft -f - <<RULES
table inet cut {
    chain input { type filter hook input priority 0; tcp sport $port drop; }
}
RULES

for rank in 0 1; do
    wait "${pids[rank]}"
    grep -q "saw: .*link between ranks 1 and 0: its data does not arrive" "$logs/$rank.log"
    grep -q "goes on as one of 2" "$logs/$rank.log"
done
