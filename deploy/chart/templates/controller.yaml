{{- $controller := include "node-health.controller" . | fromJson }}
{{- if $controller.enabled }}
{{- $name := printf "%s-controller" (include "node-health.name" .) }}
{{- $http := include "node-health.http" (list .Values.metrics $controller.port) | fromJson }}
{{- if eq (int $controller.port) (int .Values.metrics.port) }}
  {{- fail "controller.port must differ from metrics.port, since both are ports of the host" }}
{{- end }}
{{- $start := toDate "2006" "2000" }}
{{- if gt (sub (dateModify $controller.silentAfter $start | unixEpoch) (unixEpoch $start)) 86400 }}
  {{- fail "controller.silentAfter is at most 24h" }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
rules:
  # Pods show whether an agent is Ready, and whether other nodes start pods.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  # A write to the status cannot change the spec, so the controller cannot cordon or taint.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- if $controller.taintDevices }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, watch, create, delete]
  {{- else }}
  # It deletes the rules that it made while taintDevices was on.
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, delete]
  {{- end }}
  {{- if include "node-health.openshift" . }}
  {{- include "node-health.sccRule" "hostnetwork-v2" | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "node-health.labels" . | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels:
      {{- include "node-health.controllerSelector" . | nindent 6 }}
  # A new pod needs the host port, which in a small cluster only the old pod's node may have.
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        {{- include "node-health.controllerSelector" . | nindent 8 }}
        app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # It must work while the pod network does not.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- toYaml ($controller.nodeSelector | default .Values.nodeSelector) | nindent 8 }}
      tolerations:
        {{- toYaml $controller.tolerations | nindent 8 }}
      containers:
        - name: controller
          {{- include "node-health.image" (list .Values.image .Chart) | nindent 10 }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --silent-after={{ $controller.silentAfter }}
            - --prefix={{ include "node-health.prefix" . }}
            {{- if $controller.taintDevices }}
            - --taint-devices
            {{- end }}
            {{- toYaml $http.args | nindent 12 }}
          {{- if .Values.apiServer.host }}
          env:
            {{- include "node-health.apiServerEnv" .Values.apiServer | nindent 12 }}
          {{- end }}
          {{- include "node-health.portAndProbes" $http | nindent 10 }}
          securityContext:
            {{- include "node-health.unprivileged" . | nindent 12 }}
          resources:
            {{- toYaml $controller.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
      {{- if $http.mounts }}
          volumeMounts:
            {{- toYaml $http.mounts | nindent 12 }}
      volumes:
        {{- toYaml $http.volumes | nindent 8 }}
      {{- end }}
{{- end }}
