{{- if not .Values.secrets.existing }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "ckv.name" . }}
  labels: {{- include "ckv.labels" (list . "server") | nindent 4 }}
data:
  app-token: {{ .Values.secrets.appToken | b64enc | quote }}
  admin-token: {{ .Values.secrets.adminToken | b64enc | quote }}
  store-password: {{ .Values.secrets.storePassword | b64enc | quote }}
{{- end }}
