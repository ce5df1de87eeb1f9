apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ckv.name" . }}
  labels: {{- include "ckv.labels" (list . "server") | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if .Values.store.url }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels: {{- include "ckv.selector" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ckv.labels" (list . "server") | nindent 8 }}
      annotations:
        # Tokens are read once, so a change must restart the pods.
        checksum/secrets: {{ toJson .Values.secrets | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "ckv.pod" . | nindent 6 }}
      {{- include "ckv.placement" . | nindent 6 }}
      {{- include "ckv.spread" (list . "server") | nindent 6 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      terminationGracePeriodSeconds: {{ add 15 (mul 2 .Values.drainSeconds) }}
      containers:
        - name: server
          {{- include "ckv.container" . | nindent 10 }}
          args: [serve, {{ printf "/models/%s" (toString .Values.models.bundle) | quote }}]
          env:
            - {name: CKV_MODEL_ROOT, value: /models}
            - {name: CKV_WORKERS, value: {{ .Values.workers | quote }}}
            {{- with .Values.frontends }}
            - {name: CKV_FRONTENDS, value: {{ quote . }}}
            {{- end }}
            {{- if (.Values.http).enabled }}
            - {name: CKV_HTTP_PORT, value: "8080"}
            - {name: CKV_HTTP_ORIGINS, value: {{ join "," .Values.http.origins | quote }}}
            {{- end }}
            - {name: CKV_DEVICE, value: {{ .Values.device | quote }}}
            - {name: CKV_CACHE_BYTES, value: {{ .Values.cacheBytes | quote }}}
            - {name: CKV_DRAIN_SECONDS, value: {{ .Values.drainSeconds | quote }}}
            - {name: CKV_ROLLING_UPDATE, value: "true"}
            {{- $required := toString .Values.store.require }}
            - {name: CKV_REQUIRE_STORE, value: {{ has $required (list "true" "false") | ternary $required .Release.IsUpgrade | quote }}}
            - name: CKV_APP_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "ckv.secret" . }}, key: app-token}
            - name: CKV_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "ckv.secret" . }}, key: admin-token, optional: true}
            {{- if .Values.tls.secret }}
            - {name: CKV_TLS_CERT, value: /secrets/tls/tls.crt}
            - {name: CKV_TLS_KEY, value: /secrets/tls/tls.key}
            {{- end }}
            {{- include "ckv.env" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
            {{- if (.Values.http).enabled }}
            - {name: http, containerPort: 8080}
            {{- end }}
          # A new pod compiles its kernels first.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 3
          lifecycle:
            # Calls keep coming until every proxy has heard that the pod is going.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            {{- include "ckv.mounts" . | nindent 12 }}
      volumes:
        {{- include "ckv.volumes" . | nindent 8 }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ . | quote }}}
        {{- end }}
