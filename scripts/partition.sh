#!/usr/bin/env bash
# Runs four ranks on four hosts, which are network namespaces, and cuts one off with nftables. The
# other three must name it and regroup, and it must not go on alone. It needs root, ip and nft.
#
# Usage: scripts/partition.sh [RANK_TO_CUT_OFF], after `cargo build --example survive`
set -euo pipefail
cd "$(dirname "$0")/.."

victim=${1:-2}
program=${CARGO_TARGET_DIR:-target}/debug/examples/survive
prefix=rankwise$$
logs=$(mktemp -d)
pids=()

clean_up() {
    kill "${pids[@]}" 2>/dev/null || true
    for name in switch 0 1 2 3; do ip netns delete "$prefix-$name" 2>/dev/null || true; done
    tail -n +1 "$logs"/*.log
    rm -rf "$logs"
}
trap clean_up EXIT

ip netns add "$prefix-switch"
ip -n "$prefix-switch" link add bridge0 up type bridge
for rank in 0 1 2 3; do
    host=$prefix-$rank
    ip netns add "$host"
    ip -n "$host" link set lo up
    # An interface that leads nowhere comes first, so a rank must advertise the right one.
    ip -n "$host" link add spare0 up type veth peer name spare1
    ip -n "$host" address add "10.98.$rank.1/24" dev spare0
    ip -n "$host" link add eth0 up type veth peer name "port$rank" netns "$prefix-switch"
    ip -n "$host" address add "10.99.0.$((rank + 1))/24" dev eth0
    ip -n "$prefix-switch" link set "port$rank" master bridge0 up
done

export WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500
export RANKWISE_CLUSTER__BACKEND=tcp RANKWISE_CLUSTER__HEARTBEAT_TIMEOUT=2s
RANKWISE_CLUSTER__TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export RANKWISE_CLUSTER__TOKEN
# Rank 0 starts last, and its own name resolves to 127.0.1.1 there, as on Debian.
for rank in 3 2 1 0; do
    if [ "$rank" = 0 ]; then echo "127.0.1.1 head"; else echo "10.99.0.1 head"; fi >"$logs/hosts$rank"
    # shellcheck disable=SC2016
    RANK=$rank ip netns exec "$prefix-$rank" \
        sh -c 'mount --bind "$0" /etc/hosts && exec timeout 60 "$1"' "$logs/hosts$rank" "$program" \
        >"$logs/$rank.log" 2>&1 &
    pids[rank]=$!
done
for rank in 0 1 2 3; do
    timeout 30 sh -c "until grep -q 'is one of 4' '$logs/$rank.log'; do sleep 0.1; done"
done

ip netns exec "$prefix-$victim" nft -f - <<'RULES'
table inet cut {
    chain input { type filter hook input priority 0; iifname "eth0" drop; }
    chain output { type filter hook output priority 0; oifname "eth0" drop; }
}
RULES

# The cut heals once the others have gone on. What the lone rank then still says must not harm them.
timeout 30 sh -c "until grep -q 'goes on' '$logs/$(((victim + 1) % 4)).log'; do sleep 0.1; done"
ip netns exec "$prefix-$victim" nft delete table inet cut

for rank in 0 1 2 3; do
    status=0
    wait "${pids[rank]}" || status=$?
    if [ "$rank" = "$victim" ]; then
        [ "$status" = 1 ]
        grep -Eq "only rank $victim of 4 remained|went on without rank $victim" "$logs/$rank.log"
    else
        [ "$status" = 0 ]
        grep -q "saw: rank $victim is stopped or cut off" "$logs/$rank.log"
        grep -q "goes on as one of 3, without \[$victim\]" "$logs/$rank.log"
    fi
done
[ "$(grep -ho 'after [0-9]* calls' "$logs"/*.log | sort -u | wc -l)" = 1 ]
