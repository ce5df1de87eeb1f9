{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "ckv.name" . }}
  labels: {{- include "ckv.labels" (list . "server") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "ckv.name" . }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: ckv_requests_per_second}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.requestsPerSecond | quote }}}
    - type: Pods
      pods:
        metric: {name: ckv_queue_length}
        target: {type: AverageValue, averageValue: {{ .Values.autoscaling.queueLength | quote }}}
  # Each change moves users to replicas where they are cold, so it is made in small steps.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Percent, value: 50, periodSeconds: 60}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
