{{- define "node-health.changedKeys" }}
    {{- range $part := list "metadata" "status" "metadata.?labels" "metadata.?annotations" }}
    {{- $key := splitList "?" $part | last }}
    # The keys of {{ replace "?" "" $part }} that the request adds, alters or removes.
    - name: {{ $key }}
      expression: >-
        [[dyn(object).?{{ $part }}.orValue({}), dyn(oldObject).?{{ $part }}.orValue({})]].map(m,
          m[0].filter(k, !(k in m[1]) || m[0][k] != m[1][k]) + m[1].filter(k, !(k in m[0])))[0]
    {{- end }}
{{- end }}

{{- define "node-health.conditions" }}
    {{- $site := list }}
    {{- range include "node-health.pools" . | fromJson }}
    {{- range .config.rules | default list }}
    {{- $site = .condition | default "SiteProblem" | append $site }}
    {{- end }}
    {{- end }}
    {{- $builtIn := (.Files.Get "files/conditions.yaml" | fromYaml).expression }}
    {{- range $site }}
    {{- if has (lower .) (list "ready" "memorypressure" "diskpressure" "pidpressure" "networkunavailable") }}
    {{- fail (printf "config.rules: the condition %s is the kubelet's own; choose another" .) }}
    {{- end }}
    {{- end }}
    - name: conditions
      expression: {{ ternary $builtIn (printf "%s + %s" $builtIn ($site | uniq | sortAlpha | toJson)) (empty $site) | quote }}
    # The conditions that an agent of any release has added or taken over, in a list for each of its
    # entries. Those of a newer release or of a former rule are not in the list above.
    - name: written
      expression: >-
        dyn(oldObject).metadata.?managedFields.orValue([])
          .filter(m, m.?manager.orValue('') == 'node-health' && m.operation == 'Update')
          .map(m, m.?fieldsV1[?'f:status'][?'f:conditions'].orValue({}))
          .map(owned, oldObject.status.?conditions.orValue([]).map(c, c.type).filter(t,
            ['f:type', 'f:lastHeartbeatTime'].exists(f, owned[?'k:{"type":"' + t + '"}'][?f].hasValue())))
{{- end }}

{{- define "node-health.onlyMarks" }}
    # A write to the status could otherwise set capacity, addresses, finalizers or owners.
    - message: {{ . }} may change only labels, annotations and conditions
      reason: Forbidden
      expression: >-
        object.?spec == oldObject.?spec && variables.status.all(k, k == 'conditions') &&
        variables.metadata.all(k, k in ['labels', 'annotations', 'managedFields', 'resourceVersion'])
{{- end }}

{{- if and .Values.admissionPolicy (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $name := include "node-health.name" . }}
{{- $isAgent := printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $name }}
{{- $ownNode := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])" }}
{{- $amd := false }}
{{- range $pool := include "node-health.pools" . | fromJson }}
{{- $amd = or $amd (dig "amd" "socket" "" $pool.config) }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-nodes
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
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
      expression: {{ $isAgent | quote }}
  variables:
    - name: prefix
      expression: {{ include "node-health.prefix" . | squote | quote }}
    {{- include "node-health.conditions" . }}
    - name: removed
      expression: >-
        variables.written.map(types, types.filter(t, !object.status.?conditions.orValue([]).exists(c, c.type == t)))
    {{- include "node-health.changedKeys" . }}
  validations:
    - message: an agent may change only the Node that its token is bound to
      reason: Forbidden
      expression: >-
        object.metadata.name in {{ $ownNode }}
    - message: an agent may change only its own labels
      reason: Forbidden
      {{- if $amd }}
      expression: >-
        variables.labels.all(k, k.startsWith(variables.prefix) || k.startsWith('metricsexporter.amd.com.nic.'))
      {{- else }}
      # It may remove AMD's, which it set if amd.socket was once on.
      expression: >-
        variables.labels.all(k, k.startsWith(variables.prefix) ||
          k.startsWith('metricsexporter.amd.com.nic.') && !object.metadata.?labels[?k].hasValue())
      {{- end }}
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
    {{- include "node-health.onlyMarks" "an agent" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-events
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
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
      expression: {{ $isAgent | quote }}
  validations:
    - message: an agent may create Events only about the Node that its token is bound to
      reason: Forbidden
      expression: >-
        object.involvedObject.kind == 'Node' &&
        object.involvedObject.name in {{ $ownNode }}
{{- $policies := list "nodes" "events" }}
{{- if (include "node-health.controller" . | fromJson).enabled }}
{{- $policies = concat $policies (list "controller" "taints") }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-controller
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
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
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s-controller'" .Release.Namespace $name | quote }}
  variables:
    {{- include "node-health.conditions" . }}
    - name: before
      expression: dyn(oldObject).status.?conditions.orValue([])
    - name: after
      expression: dyn(object).status.?conditions.orValue([])
    {{- include "node-health.changedKeys" . }}
  validations:
    - message: the controller may change no label, and no annotation but fleet
      reason: Forbidden
      expression: >-
        size(variables.labels) == 0 && variables.annotations.all(k, k == '{{ include "node-health.prefix" . }}fleet')
    - message: the controller may only turn our False conditions Unknown, as AgentSilent
      reason: Forbidden
      expression: >-
        size(variables.after) == size(variables.before) &&
        variables.before.all(old, old in variables.after ||
          (old.type in variables.conditions || variables.written.exists(types, old.type in types)) &&
          old.status == 'False' &&
          variables.after.exists(c, c.type == old.type && c.status == 'Unknown' && c.?reason.orValue('') == 'AgentSilent'))
    {{- include "node-health.onlyMarks" "the controller" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}-taints
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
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
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s-controller'" .Release.Namespace $name | quote }}
  validations:
    - message: the controller may create and delete only rules with its own label
      reason: Forbidden
      expression: >-
        '{{ include "node-health.prefix" . }}unhealthy' in
          dyn(request.operation == 'CREATE' ? object : oldObject).metadata.?labels.orValue({})
    - message: the controller may only keep one device from new pods, with NoSchedule
      reason: Forbidden
      expression: >-
        request.operation != 'CREATE' || dyn(object).spec.taint.effect == 'NoSchedule' &&
          ['driver', 'pool', 'device'].all(key, key in dyn(object).spec.?deviceSelector.orValue({}))
{{- end }}
{{- range $policies }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}-{{ . }}
  labels:
    {{- include "node-health.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}-{{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
