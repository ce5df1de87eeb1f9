{{- if .Values.retraining.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ckv.name" . }}-retrain
  labels: {{- include "ckv.labels" (list . "retrain") | nindent 4 }}
data:
  retrain.sh: | {{- .Files.Get "files/retrain.sh" | nindent 4 }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "ckv.name" . }}-retrain
  labels: {{- include "ckv.labels" (list . "retrain") | nindent 4 }}
spec:
  schedule: {{ .Values.retraining.schedule | quote }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: {{ int .Values.retraining.deadlineSeconds }}
      backoffLimit: 1
      # A model that lost the comparison would lose it again.
      podFailurePolicy:
        rules:
          - {action: FailJob, onExitCodes: {operator: In, values: [3]}}
      template:
        metadata:
          labels: {{- include "ckv.labels" (list . "retrain") | nindent 12 }}
        spec:
          restartPolicy: Never
          {{- include "ckv.pod" . | nindent 10 }}
          {{- include "ckv.placement" . | nindent 10 }}
          {{- if .Values.store.url }}
          affinity: {{- toYaml .Values.affinity | nindent 12 }}
          {{- else }}
          # SQLite can be shared only on one machine.
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {{- include "ckv.selector" (list . "server") | nindent 22 }}
          {{- end }}
          containers:
            - name: retrain
              {{- include "ckv.container" . | nindent 14 }}
              command: [sh, /scripts/retrain.sh]
              args: {{ toStrings .Values.retraining.trainArgs | toJson }}
              env:
                - {name: MODELS, value: /models}
                - {name: RETRAIN_DAYS, value: {{ dig "retrainDays" 28 .Values.retraining | quote }}}
                - {name: TEST_HOURS, value: {{ .Values.retraining.testHours | quote }}}
                - {name: MAX_DROP, value: {{ .Values.retraining.maxDrop | quote }}}
                - {name: CKV_TARGET, value: "{{ include "ckv.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}"}
                - name: CKV_TOKEN
                  valueFrom:
                    secretKeyRef: {name: {{ include "ckv.secret" . }}, key: admin-token}
                {{- if .Values.tls.secret }}
                - {name: CKV_TLS_CA, value: /secrets/tls/ca.crt}
                {{- end }}
                {{- include "ckv.env" . | nindent 16 }}
              resources: {{- toYaml .Values.retraining.resources | nindent 16 }}
              volumeMounts:
                - {name: models, mountPath: /models}
                - {name: scripts, mountPath: /scripts, readOnly: true}
                {{- include "ckv.mounts" . | nindent 16 }}
          volumes:
            {{- include "ckv.volumes" . | nindent 12 }}
            - name: scripts
              configMap: {name: {{ include "ckv.name" . }}-retrain}
            {{- with .Values.tls.secret }}
            - name: tls
              secret: {secretName: {{ . | quote }}, items: [{key: ca.crt, path: ca.crt}]}
            {{- end }}
{{- end }}
