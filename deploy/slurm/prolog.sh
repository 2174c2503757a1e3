#!/bin/sh
# SLURM's Prolog. Keeps a job off this node if node-health reports a problem.
# Any failure of a prolog drains the node, so "cannot tell" passes, as does a missing binary.

# SLURM gives its scripts no PATH. The last folder is where the Helm chart copies the binary.
export PATH="${PATH:+$PATH:}/usr/local/bin:/usr/bin:/bin:/var/lib/node-health/bin"

node-health check
[ $? -eq 1 ] || exit 0

# Drain under our own reason first. SLURM's would be "Prolog error", which names no cause and
# which the health check never lifts.
"$(dirname "$0")/health-check.sh"
exit 1
