# A Prometheus rule file. It expects job="node-health", and the node's name in `instance` and `node`.
groups:
  - name: node-health
    rules:
      - alert: NodeHealthAgentSilent
        expr: up{job="node-health"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer, so its conditions may be stale.

      # A pod that is gone or Pending is no target, so it has no `up`. This needs kube-state-metrics.
      - alert: NodeHealthAgentMissing
        expr: >-
          group by (node) (max_over_time(up{job="node-health"}[1d]))
          and on (node) kube_node_info
          unless on (node) up{job="node-health"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} no longer runs an agent, so its conditions may be stale."

      - alert: NodeHealthNoAgents
        expr: absent(up{job="node-health"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no node-health agent.

      # The agent has weighed the fault already. The wait only spares a page for one that clears.
      - alert: NodeHealthCriticalAlert
        expr: >-
          group by (instance, id, target, action, switch) (
            node_health_alert{severity="critical"} * on (instance, id, target) group_left (switch)
              topk by (instance, id, target) (1, node_health_alert_neighbor)
            or ignoring (switch) node_health_alert{severity="critical"})
          and on (instance) node_health_mode{mode="active"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has {{ $labels.id }} on {{ $labels.target }}."

      # The share keeps the unrelated faults of a large fleet from adding up to this.
      - alert: NodeHealthSharedFault
        expr: >-
          count by (id, signature) (group by (id, signature, instance) (
            node_health_alert{severity="critical"} or node_health_alert{signature!=""})
            and on (instance) node_health_mode{mode="active"} == 1)
          >= scalar(clamp_min(count(node_health_build_info) * 0.02, 3))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} nodes have {{ $labels.id }}{{ with $labels.signature }} ({{ . }}){{ end }}.
            Look for a shared cause before you drain them.

      # Warnings count, since the dead member of a bond is only one.
      - alert: NodeHealthSwitchFault
        expr: >-
          count by (switch) (group by (switch, instance) (node_health_alert_neighbor{id=~"LinkDown|RdmaPortDown"})
            and on (instance) node_health_mode{mode="active"} == 1) >= 3
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} nodes have dead links to {{ $labels.switch }}.
            Look at that switch before you drain them.

      - alert: NodeHealthSensorFailed
        expr: group by (instance, sensor) (node_health_sensor_state{state="failed"} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.sensor }} sensor on {{ $labels.instance }} has failed. Run node-health doctor there.

      - alert: NodeHealthWritesFailing
        expr: >-
          sum by (instance) (increase(node_health_node_writes_total{result="failure"}[10m])) > 0
          unless sum by (instance) (increase(node_health_node_writes_total{result="success"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot write to its Node.

      # A controller whose writes all fail does not work either.
      # A site that has never run the controller is not told, and one that removes it is told for a day.
      - alert: NodeHealthControllerDown
        expr: >-
          group(max_over_time(node_health_controller_ready[1d]))
          unless group(node_health_controller_ready == 1 unless ignoring (result) (
            rate(node_health_controller_writes_total{result="error"}[5m]) > 0
            unless ignoring (result) rate(node_health_controller_writes_total{result="ok"}[5m]) > 0))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No node-health controller works, so each agent judges alone and a dead one is not noticed.
