{{- range $component := ternary (list "server" "envoy") (list "server") .Values.envoy.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "ckv.name" $ }}-{{ $component }}
  labels: {{- include "ckv.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  # No pod is ready while the store is down, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ckv.selector" (list $ $component) | nindent 6 }}
{{- end }}
