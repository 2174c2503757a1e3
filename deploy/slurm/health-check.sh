#!/bin/sh
# SLURM's HealthCheckProgram. Drains this node while node-health reports a problem, and lifts the
# drain once it is healthy. It leaves alone a node that carries anyone else's reason.

# SLURM gives its scripts no PATH. The last folder is where the Helm chart copies the binary.
export PATH="${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin:/var/lib/node-health/bin"
node=${SLURMD_NODENAME:-$(hostname -s)}
mark='node-health: '

line=$(node-health check)
verdict=$?
if [ "$verdict" -gt 1 ]; then
    echo "${mark}cannot tell, so nothing changes: $line" >&2
    exit 0
fi

# Without the present reason we could overwrite an administrator's.
shown=$(scontrol show node "$node") || exit 1
field() { printf '%s\n' "$shown" | sed -n "s/^ *$1=//p" | head -n 1; }
reason=$(field Reason)

case $verdict:$reason in
"1:$mark$line ["*) ;; # Already said: keep the time of the drain.
1: | "1:$mark"*)
    scontrol update NodeName="$node" State=DRAIN Reason="$mark$line"
    ;;
"0:$mark"*)
    # Not RESUME, which would also bring back a node that SLURM has since marked down.
    case $(field State) in
    *DRAIN*) scontrol update NodeName="$node" State=UNDRAIN ;;
    esac
    ;;
esac
