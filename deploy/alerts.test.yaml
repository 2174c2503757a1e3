# promtool test rules deploy/alerts.test.yaml
rule_files: [chart/files/alerts.yaml, chart/files/condition-alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a silent agent is reported, and a restart is not
    interval: 1m
    input_series:
      - {series: 'up{job="node-health",instance="a",node="a"}', values: 1x5 0x30}
      - {series: 'up{job="node-health",instance="b",node="b"}', values: 1x5 0x3 1x30}
      - {series: 'up{job="other",instance="c"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 9m, alertname: NodeHealthAgentSilent}
      - {eval_time: 20m, alertname: NodeHealthNoAgents}
      - eval_time: 20m
        alertname: NodeHealthAgentSilent
        exp_alerts:
          - exp_labels: {severity: warning, job: node-health, instance: a, node: a}
            exp_annotations:
              summary: The agent on a does not answer, so its conditions may be stale.

  - name: a node that lost its agent is reported, but not one that left or never had one
    interval: 1m
    input_series:
      - {series: 'up{job="node-health",instance="lost",node="lost"}', values: 1x5 stale}
      - {series: 'kube_node_info{node="lost"}', values: 1x30}
      - {series: 'up{job="node-health",instance="left",node="left"}', values: 1x5 stale}
      - {series: 'kube_node_info{node="left"}', values: 1x5 stale}
      - {series: 'up{job="node-health",instance="fine",node="fine"}', values: 1x30}
      - {series: 'kube_node_info{node="fine"}', values: 1x30}
      - {series: 'kube_node_info{node="never"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: NodeHealthAgentMissing
        exp_alerts:
          - exp_labels: {severity: warning, node: lost}
            exp_annotations:
              summary: lost no longer runs an agent, so its conditions may be stale.

  - name: a controller that is gone is reported, and one that has moved is not
    interval: 1m
    input_series:
      - {series: 'node_health_controller_ready{instance="old"}', values: 1x5 stale}
      - {series: 'node_health_controller_ready{instance="new"}', values: _x8 0 1x20 stale}
    alert_rule_test:
      - {eval_time: 25m, alertname: NodeHealthControllerDown}
      - eval_time: 45m
        alertname: NodeHealthControllerDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No node-health controller works, so each agent judges alone and a dead one is not noticed.

  - name: a controller is reported once all its writes fail
    interval: 1m
    input_series:
      - {series: 'node_health_controller_ready{instance="a"}', values: 1x50}
      - {series: 'node_health_controller_writes_total{instance="a",result="error"}', values: 0+1x50}
      - {series: 'node_health_controller_writes_total{instance="a",result="ok"}', values: 0+1x20 20x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: NodeHealthControllerDown}
      - eval_time: 45m
        alertname: NodeHealthControllerDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No node-health controller works, so each agent judges alone and a dead one is not noticed.

  - name: three nodes behind one switch are one alert, and each critical alert names its switch
    interval: 1m
    input_series:
      - {series: 'node_health_mode{instance="a",mode="active"}', values: 1x20}
      - {series: 'node_health_mode{instance="b",mode="active"}', values: 1x20}
      - {series: 'node_health_mode{instance="c",mode="active"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="a",id="LinkDown",target="eth2",switch="leaf-7",port="1"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="b",id="LinkDown",target="eth2",switch="leaf-7",port="2"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="c",id="RdmaPortDown",target="eth2",switch="leaf-7",port="3"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="c",id="LinkDown",target="eth3",switch="leaf-8",port="1"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="c",id="LinkDown",target="eth4",switch="leaf-8",port="2"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="c",id="LinkDown",target="eth5",switch="leaf-8",port="3"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="a",id="LinkErrors",target="eth3",switch="leaf-8",port="4"}', values: 1x20}
      - {series: 'node_health_alert_neighbor{instance="b",id="LinkErrors",target="eth3",switch="leaf-8",port="5"}', values: 1x20}
      - {series: 'node_health_alert{instance="a",id="LinkDown",target="eth2",severity="critical",action="repair"}', values: 1x20}
      - {series: 'node_health_alert{instance="a",id="GpuFault",target="gpu",severity="critical",action="reset"}', values: 1x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: NodeHealthSwitchFault
        exp_alerts:
          - exp_labels: {severity: critical, switch: leaf-7}
            exp_annotations:
              summary: 3 nodes have dead links to leaf-7. Look at that switch before you drain them.
      - eval_time: 10m
        alertname: NodeHealthCriticalAlert
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, id: LinkDown, target: eth2, action: repair, switch: leaf-7}
            exp_annotations: {summary: a has LinkDown on eth2.}
          - exp_labels: {severity: critical, instance: a, id: GpuFault, target: gpu, action: reset}
            exp_annotations: {summary: a has GpuFault on gpu.}

  - name: having no agent at all is reported
    interval: 1m
    input_series:
      - {series: 'up{job="other",instance="c"}', values: 1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: NodeHealthNoAgents
        exp_alerts:
          - exp_labels: {severity: warning, job: node-health}
            exp_annotations:
              summary: Prometheus knows of no node-health agent.

  - name: a critical alert pages, unless the agent only observes
    interval: 1m
    input_series:
      - {series: 'node_health_alert{instance="a",id="LinkDown",target="eth0",severity="critical",action="repair"}', values: 1x10}
      - {series: 'node_health_alert{instance="a",id="LinkFlapping",target="eth1",severity="warning",action="none"}', values: 1x10}
      - {series: 'node_health_mode{instance="a",mode="active"}', values: 1x10}
      - {series: 'node_health_alert{instance="b",id="LinkDown",target="eth0",severity="critical",action="repair"}', values: 1x10}
      - {series: 'node_health_mode{instance="b",mode="active"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: NodeHealthCriticalAlert}
      - eval_time: 6m
        alertname: NodeHealthCriticalAlert
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, id: LinkDown, target: eth0, action: repair}
            exp_annotations:
              summary: a has LinkDown on eth0.

  - name: one signature on three nodes is shared; three signatures, or three links of a node, are not
    interval: 1m
    input_series:
      - {series: 'node_health_build_info{instance="a"}', values: 1x5}
      - {series: 'node_health_build_info{instance="b"}', values: 1x5}
      - {series: 'node_health_build_info{instance="c"}', values: 1x5}
      - {series: 'node_health_mode{instance="a",mode="active"}', values: 1x5}
      - {series: 'node_health_mode{instance="b",mode="active"}', values: 1x5}
      - {series: 'node_health_mode{instance="c",mode="active"}', values: 1x5}
      # This one only observes.
      - {series: 'node_health_mode{instance="d",mode="active"}', values: 0x5}
      - {series: 'node_health_alert{instance="d",id="SandboxFailing",severity="warning",signature="ipam"}', values: 1x5}
      - {series: 'node_health_alert{instance="a",id="SandboxFailing",severity="warning",signature="ipam"}', values: 1x5}
      - {series: 'node_health_alert{instance="b",id="SandboxFailing",severity="warning",signature="ipam"}', values: 1x5}
      - {series: 'node_health_alert{instance="c",id="SandboxFailing",severity="warning",signature="ipam"}', values: 1x5}
      - {series: 'node_health_alert{instance="a",id="SandboxWedged",severity="critical",signature="x"}', values: 1x5}
      - {series: 'node_health_alert{instance="b",id="SandboxWedged",severity="critical",signature="y"}', values: 1x5}
      - {series: 'node_health_alert{instance="c",id="SandboxWedged",severity="critical",signature="z"}', values: 1x5}
      - {series: 'node_health_alert{instance="a",id="LinkDown",severity="critical",target="eth0"}', values: 1x5}
      - {series: 'node_health_alert{instance="a",id="LinkDown",severity="critical",target="eth1"}', values: 1x5}
      - {series: 'node_health_alert{instance="a",id="LinkDown",severity="critical",target="eth2"}', values: 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: NodeHealthSharedFault
        exp_alerts:
          - exp_labels: {severity: critical, id: SandboxFailing, signature: ipam}
            exp_annotations:
              summary: 3 nodes have SandboxFailing (ipam). Look for a shared cause before you drain them.

  - name: a failed sensor is reported, and an unsupported one is not
    interval: 1m
    input_series:
      - {series: 'node_health_sensor_state{instance="a",sensor="pcie",state="failed"}', values: 1x20}
      - {series: 'node_health_sensor_state{instance="a",sensor="rdma",state="failed"}', values: 0x20}
      - {series: 'node_health_sensor_state{instance="a",sensor="rdma",state="unsupported"}', values: 1x20}
    alert_rule_test:
      - eval_time: 16m
        alertname: NodeHealthSensorFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, sensor: pcie}
            exp_annotations:
              summary: The pcie sensor on a has failed. Run node-health doctor there.

  - name: writes that keep failing are reported, and those that get through are not
    interval: 1m
    input_series:
      - {series: 'node_health_node_writes_total{instance="a",result="failure"}', values: 0+1x30}
      - {series: 'node_health_node_writes_total{instance="a",result="success"}', values: 4x30}
      - {series: 'node_health_node_writes_total{instance="b",result="failure"}', values: 0+1x30}
      - {series: 'node_health_node_writes_total{instance="b",result="success"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: NodeHealthWritesFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The agent on a cannot write to its Node.

  - name: a true condition has its own alert, unless the agent only observes
    interval: 1m
    input_series:
      - {series: 'node_health_condition{instance="a",condition="PCIeProblem",status="true"}', values: 1x10}
      - {series: 'node_health_condition{instance="a",condition="OperatorAlert",status="true"}', values: 0x10}
      - {series: 'node_health_mode{instance="a",mode="active"}', values: 1x10}
      - {series: 'node_health_condition{instance="b",condition="PCIeProblem",status="true"}', values: 1x10}
      - {series: 'node_health_mode{instance="b",mode="active"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: NodeHealthOperatorAlert}
      - eval_time: 8m
        alertname: NodeHealthPCIeProblem
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, condition: PCIeProblem}
            exp_annotations:
              summary: PCIeProblem is True on a.
