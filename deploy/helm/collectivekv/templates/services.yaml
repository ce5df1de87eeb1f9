apiVersion: v1
kind: Service
metadata:
  name: {{ include "ckv.name" . }}
  labels: {{- include "ckv.labels" (list . "entry") | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "ckv.selector" (list . (ternary "envoy" "server" .Values.envoy.enabled)) | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc, appProtocol: grpc}
---
# Resolves to every ready replica, for Envoy and for clients that balance by themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ckv.name" . }}-replicas
  labels: {{- include "ckv.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "ckv.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
    - {name: metrics, port: 9464}
{{- if (.Values.http).enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ckv.name" . }}-http
  labels: {{- include "ckv.labels" (list . "entry") | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "ckv.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.http.port | default 8080 }}, targetPort: http, appProtocol: {{ .Values.tls.secret | empty | ternary "http" "https" }}}
{{- end }}
