# For node-healthcheck-operator with Self Node Remediation: see docs/install.md.
apiVersion: remediation.medik8s.io/v1alpha1
kind: NodeHealthCheck
metadata:
  name: node-health-reboot
spec:
  selector:
    matchExpressions:
      - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
  # Only this condition: a reboot does not mend a cable.
  unhealthyConditions:
    - {type: RebootRecommended, status: "True", duration: 300s}
  # With more nodes unhealthy than this, none is rebooted: the cause is likely a shared one.
  maxUnhealthy: 2
  remediationTemplate:
    apiVersion: self-node-remediation.medik8s.io/v1alpha1
    kind: SelfNodeRemediationTemplate
    name: self-node-remediation-automatic-strategy-template
    # Where that operator is installed.
    namespace: openshift-workload-availability
