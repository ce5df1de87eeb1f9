{{- if .Values.envoy.enabled }}
{{- $replicas := printf "address: %s-replicas.%s.svc" (include "ckv.name" .) .Release.Namespace }}
{{- $config := .Files.Get "files/envoy.yaml" | replace "address: collectivekv-replicas" $replicas }}
{{- $config = print $config "\nadmin: {address: {socket_address: {address: 127.0.0.1, port_value: 9901}}}\n" }}
{{- $pause := add 10 .Values.drainSeconds }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ckv.name" . }}-envoy
  labels: {{- include "ckv.labels" (list . "envoy") | nindent 4 }}
data:
  envoy.yaml: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "ckv.name" . }}-envoy
  labels: {{- include "ckv.labels" (list . "envoy") | nindent 4 }}
spec:
  replicas: {{ .Values.envoy.replicas }}
  selector:
    matchLabels: {{- include "ckv.selector" (list . "envoy") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "ckv.labels" (list . "envoy") | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "ckv.pod" . | nindent 6 }}
      {{- include "ckv.spread" (list . "envoy") | nindent 6 }}
      terminationGracePeriodSeconds: {{ add 5 $pause }}
      containers:
        - name: envoy
          image: {{ .Values.envoy.image | quote }}
          {{- include "ckv.confined" . | nindent 10 }}
          command: [envoy]
          args: [
            --config-path, /config/envoy.yaml, --disable-hot-restart, --concurrency, {{ .Values.envoy.concurrency | quote }},
            --drain-strategy, immediate, --drain-time-s, "5",
          ]
          ports:
            - {name: grpc, containerPort: 50050}
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
          lifecycle:
            # It accepts connections for 5 s more, until the Service has dropped it. Then calls have time to end.
            preStop:
              exec:
                command: [sh, -c, 'bash -c "$0"; sleep {{ $pause }}', {{ .Files.Get "files/drain-envoy.sh" | quote }}]
          resources: {{- toYaml .Values.envoy.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "ckv.name" . }}-envoy}
{{- end }}
