# docs/install.md explains these.

image:
  # The name in the archive that `cargo xtask image` writes. Set your registry's, once it is there.
  repository: localhost/node-health
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The agent's config file (docs/configuration.md). Agents take up a change without a restart.
config: {}

# The way back out: with true, every agent only observes, whatever its own config or its pool's says.
observeOnly: false

# Nodes whose poolLabel has one of a pool's values get that pool's config and image, merged over
# the above.
poolLabel: node.kubernetes.io/instance-type
pools: {}
#  gpu:
#    values: [gpu-8x400g]
#    config:
#      links:
#        expected: [{driver: mlx5_core, minUp: 8}]
#    image: {tag: 0.2.0}

# Grants OpenShift's SecurityContextConstraints. "auto" does so if the cluster has that API.
openshift: auto

# With false, the agent has the capabilities below and no others.
privileged: true
capabilities:
  - BPF # load the probes
  - PERFMON # attach them to tracepoints, and read kernel memory from them
  - NET_ADMIN # devlink health, and links in pods' namespaces
  - NET_BROADCAST # hear of links in pods' namespaces
  - NET_RAW # hear LLDP, which names the switch port
  - SYS_RESOURCE # raise the memlock limit, before Linux 5.11
  - SYSLOG # read the kernel log

# Tells one node's fault from the cluster's, and notices silent agents (docs/fleet.md).
# files/controller.yaml has the defaults of replicas, silentAfter, resources and tolerations.
# `port` is metrics.port + 1 unless it is set, and `nodeSelector` is the agents'.
controller:
  enabled: true
  # Keeps the scheduler from allocating the faulty devices of DRA drivers (docs/dra.md).
  taintDevices: false

# Confines each agent to its own marks on its own Node, and the controller to its own.
# Left out below Kubernetes 1.30.
admissionPolicy: true

# Reach the API server here, not by the cluster IP, which needs kube-proxy or the CNI's agent.
apiServer:
  host: ""
  port: 6443

# Copies the binary to the host, for node-problem-detector and SLURM.
hostBinary:
  enabled: false
  folder: /var/lib/node-health/bin

metrics:
  # An address on the host: "::" for IPv6, 127.0.0.1 for the kubelet's probes alone.
  address: 0.0.0.0
  port: 9464
  # A Secret with tls.crt and tls.key.
  tlsSecret: ""
  # A Secret with ca.crt. Scrapers must then show a certificate from that CA.
  clientCaSecret: ""
  # A Secret with token. Scrapers must then send it.
  tokenSecret: ""
  # The next two need the Prometheus operator.
  podMonitor:
    enabled: false
    labels: {}
    # Merged over the PodMonitor's endpoint: interval, tlsConfig and the like.
    endpoint: {}
  rules:
    enabled: false
    # Adds an alert for each condition, so that Alertmanager can route by it.
    perCondition: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# From the figures in docs/performance.md. The limit covers the peak at start, when the agent
# reads the kernel's BTF. There is none on CPU: throttling would delay the report of a fault.
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 128Mi

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
# For files that the config names, such as tenant.tlsCert.
extraVolumes: []
extraVolumeMounts: []

# The job that removes our marks from every Node after `helm uninstall`.
cleanup:
  enabled: true
  # Not every taint, or it could be sent to a node that is offline.
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists}
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: nvidia.com/gpu, operator: Exists}
    - {key: amd.com/gpu, operator: Exists}
