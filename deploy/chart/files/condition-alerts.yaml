# A Prometheus rule for each condition. Made by `cargo xtask generate`.
groups:
  - name: node-health-conditions
    rules:
      - alert: NodeHealthNetworkLinkProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="NetworkLinkProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: NetworkLinkProblem is True on {{ $labels.instance }}.
      - alert: NodeHealthPCIeProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="PCIeProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: PCIeProblem is True on {{ $labels.instance }}.
      - alert: NodeHealthPodSandboxProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="PodSandboxProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: PodSandboxProblem is True on {{ $labels.instance }}.
      - alert: NodeHealthOperatorAlert
        expr: >-
          group by (instance, condition) (node_health_condition{condition="OperatorAlert", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: OperatorAlert is True on {{ $labels.instance }}.
      - alert: NodeHealthRebootRecommended
        expr: >-
          group by (instance, condition) (node_health_condition{condition="RebootRecommended", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: RebootRecommended is True on {{ $labels.instance }}.
      - alert: NodeHealthGPUProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="GPUProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: GPUProblem is True on {{ $labels.instance }}.
      - alert: NodeHealthKernelProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="KernelProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: KernelProblem is True on {{ $labels.instance }}.
      - alert: NodeHealthStorageProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="StorageProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: StorageProblem is True on {{ $labels.instance }}.
      - alert: NodeHealthMemoryProblem
        expr: >-
          group by (instance, condition) (node_health_condition{condition="MemoryProblem", status="true"} == 1)
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: MemoryProblem is True on {{ $labels.instance }}.
