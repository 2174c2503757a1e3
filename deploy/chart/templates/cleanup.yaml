{{- /*
This runs after the agents' account is gone, so an agent that is still stopping, or is on an
offline node, cannot put its marks back.
*/}}
{{- define "node-health.cleanupMetadata" -}}
name: {{ include "node-health.name" . }}-cleanup
labels:
  {{- include "node-health.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- if .Values.cleanup.enabled }}
{{- $name := printf "%s-cleanup" (include "node-health.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "node-health.cleanupMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "node-health.cleanupMetadata" . | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, delete]
  {{- if include "node-health.openshift" . }}
  {{- include "node-health.sccRule" "hostnetwork-v2" | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "node-health.cleanupMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace | quote }}
  {{- include "node-health.cleanupMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 4
  # A job that cannot start must not wait, and then strip the marks of a later install.
  activeDeadlineSeconds: 600
  template:
    metadata:
      labels:
        {{- include "node-health.labels" . | nindent 8 }}
        app.kubernetes.io/component: cleanup
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      # It must start on a node whose pod network is wedged, too.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      nodeSelector:
        {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations:
        {{- toYaml .Values.cleanup.tolerations | nindent 8 }}
      containers:
        - name: cleanup
          {{- include "node-health.image" (list .Values.image .Chart) | nindent 10 }}
          args:
            - cleanup
            - --prefix={{ include "node-health.prefix" . }}
          {{- if .Values.apiServer.host }}
          env:
            {{- include "node-health.apiServerEnv" .Values.apiServer | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "node-health.unprivileged" . | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
