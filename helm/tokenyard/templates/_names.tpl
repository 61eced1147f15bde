{{- define "tokenyard.name" -}}
{{- $name := .Values.fullnameOverride | default (contains "tokenyard" .Release.Name | ternary .Release.Name (print .Release.Name "-tokenyard")) -}}
{{- if or (gt (len $name) 47) (not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" $name)) -}}
{{- fail (printf "KubeRay refuses the name %q: set fullnameOverride to at most 47 of a-z, 0-9 and -, with a letter first." $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* For pods. A version here would start a second cluster at each upgrade of the chart. */}}
{{- define "tokenyard.selector" -}}
app.kubernetes.io/part-of: tokenyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "tokenyard.labels" -}}
{{ include "tokenyard.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ print .Chart.Name "-" .Chart.Version | replace "+" "_" }}
{{- end -}}

{{/* Takes the root and one of hub, apiKeys, ray and redis. */}}
{{- define "tokenyard.secretName" -}}
{{- $root := first . -}}
{{- (get $root.Values (last .)).existingSecret | default (print (include "tokenyard.name" $root) "-" (kebabcase (last .))) -}}
{{- end -}}

{{- define "tokenyard.address" -}}
{{ include "tokenyard.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end -}}

{{- define "tokenyard.pullSecrets" -}}
{{- with .Values.images.pullSecrets -}}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end -}}
{{- end -}}
