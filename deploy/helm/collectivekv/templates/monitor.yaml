{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "ckv.name" . }}
  labels:
    {{- include "ckv.labels" (list . "server") | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # Names the job collectivekv, as deploy/alerts.yml expects.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "ckv.selector" (list . "server") | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .Values.serviceMonitor.interval | quote }}}
{{- end }}
