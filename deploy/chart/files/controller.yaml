# The defaults of the chart's `controller` values.
enabled: true
replicas: 1
silentAfter: 2m
taintDevices: false
# From the figures in docs/performance.md, for 5,000 Nodes.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 256Mi
tolerations:
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: node.kubernetes.io/network-unavailable, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}
  # Leave a dead node after this long, and not after the usual five minutes.
  - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
  - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
