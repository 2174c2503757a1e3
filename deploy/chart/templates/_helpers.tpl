{{- define "node-health.name" -}}
{{- $name := .Release.Name -}}
{{- ternary $name (printf "%s-node-health" $name) (contains "node-health" $name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "node-health.selector" -}}
app.kubernetes.io/name: node-health
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "node-health.labels" -}}
{{ include "node-health.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "node-health.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* With its closing slash. */}}
{{- define "node-health.prefix" -}}
{{ dig "kubernetes" "prefix" "node-health" (.Values.config | default dict) | trimSuffix "/" }}/
{{- end }}

{{- define "node-health.apiServerEnv" -}}
- name: KUBERNETES_SERVICE_HOST
  value: {{ .host | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ .port | quote }}
{{- end }}

{{/*
Every pool as JSON: {name: {object, operator, values, config}}. "default" has the nodes of no
other pool. One label decides, so no node can be in two.
*/}}
{{- define "node-health.pools" -}}
{{- $name := include "node-health.name" . -}}
{{- $common := .Values.config | default dict | deepCopy -}}
{{- $pools := dict -}}
{{- $taken := list -}}
{{- range $pool, $spec := .Values.pools -}}
  {{- range $spec.values -}}
    {{- if has . $taken -}}
      {{- fail (printf "pools.%s.values: %q is already in a pool, and a node can run only one agent" $pool .) -}}
    {{- end -}}
    {{- $taken = append $taken . -}}
  {{- end -}}
  {{- if hasKey ($spec.config | default dict) "kubernetes" -}}
    {{- fail (printf "pools.%s.config.kubernetes: all pools share it, so set config.kubernetes" $pool) -}}
  {{- end -}}
  {{- $config := mergeOverwrite (deepCopy $common) (deepCopy ($spec.config | default dict)) -}}
  {{- $_ := set $pools $pool (dict "object" (printf "%s-%s" $name $pool) "operator" "In" "values" $spec.values "config" $config) -}}
{{- end -}}
{{- $_ := set $pools "default" (dict "object" $name "operator" "NotIn" "values" $taken "config" $common) -}}
{{- range $pool := ternary $pools dict (.Values.observeOnly | default false) -}}
  {{- $_ := set $pool.config "observeOnly" true -}}
{{- end -}}
{{- toJson $pools -}}
{{- end }}
