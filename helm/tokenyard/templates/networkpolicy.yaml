{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $scraped := or $.Values.monitoring.scrape $.Values.monitoring.scrapeRay }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tokenyard.name" $ }}
  labels: {{- include "tokenyard.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenyard.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # On every port: Ray picks its own, and so does each replica that sends KV cache through NIXL.
    - from:
        - podSelector:
            matchLabels: {{- include "tokenyard.selector" $ | nindent 14 }}
    - ports: [{port: 8000}]
      from: {{- toYaml .clients | nindent 8 }}
    {{- /* A rule with no peers would let everyone in. */}}
    {{- with .kuberay }}
    - ports: [{port: 8265}]  # Ray's dashboard.
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if and $scraped .prometheus }}
    - ports: [{port: 8000}, {port: 8080}]
      from: {{- toYaml .prometheus | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
