#!/bin/sh
# Prints the chart with its defaults: deploy/render.sh > deploy/node-health.yaml
# Arguments go to `helm template`, such as --set image.repository=REGISTRY/node-health.
set -eu

chart=$("${HELM:-helm}" template node-health "$(dirname "$0")/chart" \
    --namespace node-health --kube-version 1.34.0 --no-hooks "$@")

cat <<END
# Rendered from deploy/chart by deploy/render.sh.
apiVersion: v1
kind: Namespace
metadata:
  name: node-health
  labels:
    pod-security.kubernetes.io/enforce: privileged
END
# Versions of Helm differ in the blank lines that they leave.
printf '%s\n' "$chart" | grep -v '^ *$'
