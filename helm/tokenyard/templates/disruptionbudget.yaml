{{- $routers := include "tokenyard.routerBounds" . | fromJson }}
{{- if and .Values.disruptionBudget.enabled (gt (int $routers.min) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tokenyard.name" . }}-routers
  labels: {{- include "tokenyard.labels" . | nindent 4 }}
spec:
  # maxUnavailable needs an owner that Kubernetes can scale, which a RayCluster is not.
  minAvailable: {{ sub $routers.min 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tokenyard.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
{{- end }}
