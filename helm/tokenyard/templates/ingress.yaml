{{- with .Values.ingress }}
{{- if .enabled }}
{{- /* A whole answer is silent until it ends. The routers limit a body's size, in the API's shape. */}}
{{- $patience := max 3600 (include "tokenyard.drainSeconds" $) | toString }}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $patience
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $patience
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "tokenyard.name" $ }}
  labels: {{- include "tokenyard.labels" $ | nindent 4 }}
  annotations: {{- mergeOverwrite $streaming .annotations | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - secretName: {{ quote .tlsSecret }}
      hosts: [{{ required "ingress.tlsSecret needs ingress.host." .host | quote }}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "tokenyard.name" $ }}
                port: {name: serve}
{{- end }}
{{- end }}
