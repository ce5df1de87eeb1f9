{{- if not .Values.store.url }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "ckv.name" . }}
  labels: {{- include "ckv.labels" (list . "server") | nindent 4 }}
  annotations:
    # It holds the events, so it outlives an uninstall or a move to Valkey.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.store.sqlite.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.store.sqlite.size | quote }}}
{{- end }}
