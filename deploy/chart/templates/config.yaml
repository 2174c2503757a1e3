{{- range $pool := include "node-health.pools" . | fromJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $pool.object }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "node-health.labels" $ | nindent 4 }}
data:
  config.yaml: |
    {{- toYaml $pool.config | nindent 4 }}
{{- end }}
