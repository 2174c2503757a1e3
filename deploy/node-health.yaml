# Rendered from deploy/chart by deploy/render.sh.
apiVersion: v1
kind: Namespace
metadata:
  name: node-health
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: node-health/templates/controller.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-health-controller
  namespace: "node-health"
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
---
# Source: node-health/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-health
  namespace: "node-health"
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
---
# Source: node-health/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: node-health
  namespace: "node-health"
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
data:
  config.yaml: |
    {}
---
# Source: node-health/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-health-controller
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
rules:
  # Pods show whether an agent is Ready, and whether other nodes start pods.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  # A write to the status cannot change the spec, so the controller cannot cordon or taint.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # It deletes the rules that it made while taintDevices was on.
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, delete]
---
# Source: node-health/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-health
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # A write to the status cannot change the spec, so the agent cannot cordon or taint.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
---
# Source: node-health/templates/controller.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-health-controller
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: node-health-controller
subjects:
  - kind: ServiceAccount
    name: node-health-controller
    namespace: "node-health"
---
# Source: node-health/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-health
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: node-health
subjects:
  - kind: ServiceAccount
    name: node-health
    namespace: "node-health"
---
# Source: node-health/templates/rbac.yaml
# A Node has no namespace, so its Events go to "default".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: node-health-events
  namespace: default
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: node-health/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: node-health-events
  namespace: default
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: node-health-events
subjects:
  - kind: ServiceAccount
    name: node-health
    namespace: "node-health"
---
# Source: node-health/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-health
  namespace: "node-health"
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: node-health
      app.kubernetes.io/instance: "node-health"
      app.kubernetes.io/component: agent
      node-health/pool: "default"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: node-health
        app.kubernetes.io/instance: "node-health"
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/component: agent
        node-health/pool: "default"
    spec:
      serviceAccountName: node-health
      priorityClassName: "system-node-critical"
      hostNetwork: true
      hostPID: true
      # The node's resolver: the cluster's needs the pod network.
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      securityContext:
        runAsUser: 0
        # Under SELinux, the type that may use the host's folders.
        seLinuxOptions:
          type: spc_t
      containers:
        - name: agent
          image: "localhost/node-health:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --config=/etc/node-health/config.yaml
            - --listen=0.0.0.0:9464
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: 9464
              hostPort: 9464
          # Patient, since a node in trouble is often a slow one.
          livenessProbe:
            httpGet:
              path: /healthz
              host: 127.0.0.1
              port: metrics
              scheme: HTTP
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              host: 127.0.0.1
              port: metrics
              scheme: HTTP
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            readOnlyRootFilesystem: true
            privileged: true
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/node-health
              readOnly: true
            - name: state
              mountPath: /var/lib/node-health
            - name: socket
              mountPath: /run/node-health
            - name: kernel-log
              mountPath: /dev/kmsg
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: node-health
        - name: state
          hostPath:
            path: /var/lib/node-health
            type: DirectoryOrCreate
        - name: socket
          hostPath:
            path: /run/node-health
            type: DirectoryOrCreate
        - name: kernel-log
          hostPath:
            path: /dev/kmsg
---
# Source: node-health/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: node-health-controller
  namespace: "node-health"
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: node-health-controller
      app.kubernetes.io/instance: "node-health"
      app.kubernetes.io/component: controller
  # A new pod needs the host port, which in a small cluster only the old pod's node may have.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: node-health-controller
        app.kubernetes.io/instance: "node-health"
        app.kubernetes.io/component: controller
        app.kubernetes.io/version: "0.1.0"
    spec:
      serviceAccountName: node-health-controller
      priorityClassName: "system-node-critical"
      # It must work while the pod network does not.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: node.kubernetes.io/network-unavailable
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
        - key: nvidia.com/gpu
          operator: Exists
        - key: amd.com/gpu
          operator: Exists
        - effect: NoExecute
          key: node.kubernetes.io/unreachable
          operator: Exists
          tolerationSeconds: 30
        - effect: NoExecute
          key: node.kubernetes.io/not-ready
          operator: Exists
          tolerationSeconds: 30
      containers:
        - name: controller
          image: "localhost/node-health:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --namespace=node-health
            - --silent-after=2m
            - --prefix=node-health/
            - --listen=0.0.0.0:9465
          ports:
            - name: metrics
              containerPort: 9465
              hostPort: 9465
          # Patient, since a node in trouble is often a slow one.
          livenessProbe:
            httpGet:
              path: /healthz
              host: 127.0.0.1
              port: metrics
              scheme: HTTP
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              host: 127.0.0.1
              port: metrics
              scheme: HTTP
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 32Mi
          terminationMessagePolicy: FallbackToLogsOnError
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-health-nodes
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: agent
      expression: "request.userInfo.username == 'system:serviceaccount:node-health:node-health'"
  variables:
    - name: prefix
      expression: "'node-health/'"
    - name: conditions
      expression: "['NetworkLinkProblem', 'PCIeProblem', 'PodSandboxProblem', 'OperatorAlert', 'RebootRecommended', 'GPUProblem', 'KernelProblem', 'StorageProblem', 'MemoryProblem']"
    # The conditions that an agent of any release has added or taken over, in a list for each of its
    # entries. Those of a newer release or of a former rule are not in the list above.
    - name: written
      expression: >-
        dyn(oldObject).metadata.?managedFields.orValue([])
          .filter(m, m.?manager.orValue('') == 'node-health' && m.operation == 'Update')
          .map(m, m.?fieldsV1[?'f:status'][?'f:conditions'].orValue({}))
          .map(owned, oldObject.status.?conditions.orValue([]).map(c, c.type).filter(t,
            ['f:type', 'f:lastHeartbeatTime'].exists(f, owned[?'k:{"type":"' + t + '"}'][?f].hasValue())))
    - name: removed
      expression: >-
        variables.written.map(types, types.filter(t, !object.status.?conditions.orValue([]).exists(c, c.type == t)))
    # The keys of metadata that the request adds, alters or removes.
    - name: metadata
      expression: >-
        [[dyn(object).?metadata.orValue({}), dyn(oldObject).?metadata.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    # The keys of status that the request adds, alters or removes.
    - name: status
      expression: >-
        [[dyn(object).?status.orValue({}), dyn(oldObject).?status.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    # The keys of metadata.labels that the request adds, alters or removes.
    - name: labels
      expression: >-
        [[dyn(object).?metadata.?labels.orValue({}), dyn(oldObject).?metadata.?labels.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    # The keys of metadata.annotations that the request adds, alters or removes.
    - name: annotations
      expression: >-
        [[dyn(object).?metadata.?annotations.orValue({}), dyn(oldObject).?metadata.?annotations.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
  validations:
    - message: an agent may change only the Node that its token is bound to
      reason: Forbidden
      expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    - message: an agent may change only its own labels
      reason: Forbidden
      # It may remove AMD's, which it set if amd.socket was once on.
      expression: >-
        variables.labels.all(k, k.startsWith(variables.prefix) ||
          k.startsWith('metricsexporter.amd.com.nic.') && !object.metadata.?labels[?k].hasValue())
    - message: an agent may change only its own annotations
      reason: Forbidden
      expression: variables.annotations.all(k, k.startsWith(variables.prefix))
    - message: only the controller may change the annotation fleet
      reason: Forbidden
      expression: "!(variables.prefix + 'fleet' in variables.annotations)"
    - message: an agent may change only its own conditions
      reason: Forbidden
      expression: >-
        sets.equivalent(
          object.status.?conditions.orValue([]).filter(c, !(c.type in variables.conditions)),
          oldObject.status.?conditions.orValue([]).filter(c,
            !(c.type in variables.conditions) && !variables.removed.exists(types, c.type in types)))
    # A write to the status could otherwise set capacity, addresses, finalizers or owners.
    - message: an agent may change only labels, annotations and conditions
      reason: Forbidden
      expression: >-
        object.?spec == oldObject.?spec && variables.status.all(k, k == 'conditions') &&
        variables.metadata.all(k, k in ['labels', 'annotations', 'managedFields', 'resourceVersion'])
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-health-events
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
  matchConditions:
    - name: agent
      expression: "request.userInfo.username == 'system:serviceaccount:node-health:node-health'"
  validations:
    - message: an agent may create Events only about the Node that its token is bound to
      reason: Forbidden
      expression: >-
        object.involvedObject.kind == 'Node' &&
        object.involvedObject.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-health-controller
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes, nodes/status]
  matchConditions:
    - name: controller
      expression: "request.userInfo.username == 'system:serviceaccount:node-health:node-health-controller'"
  variables:
    - name: conditions
      expression: "['NetworkLinkProblem', 'PCIeProblem', 'PodSandboxProblem', 'OperatorAlert', 'RebootRecommended', 'GPUProblem', 'KernelProblem', 'StorageProblem', 'MemoryProblem']"
    # The conditions that an agent of any release has added or taken over, in a list for each of its
    # entries. Those of a newer release or of a former rule are not in the list above.
    - name: written
      expression: >-
        dyn(oldObject).metadata.?managedFields.orValue([])
          .filter(m, m.?manager.orValue('') == 'node-health' && m.operation == 'Update')
          .map(m, m.?fieldsV1[?'f:status'][?'f:conditions'].orValue({}))
          .map(owned, oldObject.status.?conditions.orValue([]).map(c, c.type).filter(t,
            ['f:type', 'f:lastHeartbeatTime'].exists(f, owned[?'k:{"type":"' + t + '"}'][?f].hasValue())))
    - name: before
      expression: dyn(oldObject).status.?conditions.orValue([])
    - name: after
      expression: dyn(object).status.?conditions.orValue([])
    # The keys of metadata that the request adds, alters or removes.
    - name: metadata
      expression: >-
        [[dyn(object).?metadata.orValue({}), dyn(oldObject).?metadata.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    # The keys of status that the request adds, alters or removes.
    - name: status
      expression: >-
        [[dyn(object).?status.orValue({}), dyn(oldObject).?status.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    # The keys of metadata.labels that the request adds, alters or removes.
    - name: labels
      expression: >-
        [[dyn(object).?metadata.?labels.orValue({}), dyn(oldObject).?metadata.?labels.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    # The keys of metadata.annotations that the request adds, alters or removes.
    - name: annotations
      expression: >-
        [[dyn(object).?metadata.?annotations.orValue({}), dyn(oldObject).?metadata.?annotations.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
  validations:
    - message: the controller may change no label, and no annotation but fleet
      reason: Forbidden
      expression: >-
        size(variables.labels) == 0 && variables.annotations.all(k, k == 'node-health/fleet')
    - message: the controller may only turn our False conditions Unknown, as AgentSilent
      reason: Forbidden
      expression: >-
        size(variables.after) == size(variables.before) &&
        variables.before.all(old, old in variables.after ||
          (old.type in variables.conditions || variables.written.exists(types, old.type in types)) &&
          old.status == 'False' &&
          variables.after.exists(c, c.type == old.type && c.status == 'Unknown' && c.?reason.orValue('') == 'AgentSilent'))
    # A write to the status could otherwise set capacity, addresses, finalizers or owners.
    - message: the controller may change only labels, annotations and conditions
      reason: Forbidden
      expression: >-
        object.?spec == oldObject.?spec && variables.status.all(k, k == 'conditions') &&
        variables.metadata.all(k, k in ['labels', 'annotations', 'managedFields', 'resourceVersion'])
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-health-taints
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, DELETE]
        resources: [devicetaintrules]
  matchConditions:
    - name: controller
      expression: "request.userInfo.username == 'system:serviceaccount:node-health:node-health-controller'"
  validations:
    - message: the controller may create and delete only rules with its own label
      reason: Forbidden
      expression: >-
        'node-health/unhealthy' in
          dyn(request.operation == 'CREATE' ? object : oldObject).metadata.?labels.orValue({})
    - message: the controller may only keep one device from new pods, with NoSchedule
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || dyn(object).spec.taint.effect == 'NoSchedule' &&
          ['driver', 'pool', 'device'].all(key, key in dyn(object).spec.?deviceSelector.orValue({}))
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-health-nodes
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: node-health-nodes
  validationActions: [Deny]
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-health-events
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: node-health-events
  validationActions: [Deny]
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-health-controller
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: node-health-controller
  validationActions: [Deny]
---
# Source: node-health/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-health-taints
  labels:
    app.kubernetes.io/name: node-health
    app.kubernetes.io/instance: "node-health"
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: node-health-taints
  validationActions: [Deny]
