{{/* Short enough for every suffix, within a CronJob's 52 characters. */}}
{{- define "ckv.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 43 | trimSuffix "-" -}}
{{- end }}

{{/* These two take a list: the root, and the component. */}}
{{- define "ckv.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "ckv.labels" -}}
{{ include "ckv.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "ckv.secret" -}}
{{ .Values.secrets.existing | default (include "ckv.name" .) }}
{{- end }}

{{- define "ckv.pod" -}}
# Service links would set CKV_PORT=tcp://... for any Service named ckv, and the server reads CKV_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "ckv.confined" -}}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "ckv.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "ckv.selector" . | nindent 8 }}
{{- end }}

{{/* The rest is what the server and the retraining job have in common. */}}
{{- define "ckv.placement" -}}
nodeSelector: {{- toYaml .Values.nodeSelector | nindent 2 }}
tolerations: {{- toYaml .Values.tolerations | nindent 2 }}
{{- end }}

{{- define "ckv.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{ include "ckv.confined" . }}
{{- end }}

{{- define "ckv.env" -}}
{{- $store := .Values.store.url | default "/data/store" }}
{{- if .Values.store.caSecret }}
{{- $store = printf "%s%stls_ca=/secrets/store/ca.crt" $store (contains "?" $store | ternary "&" "?") }}
{{- end -}}
- {name: CKV_STORE, value: {{ quote $store }}}
- name: CKV_STORE_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ include "ckv.secret" . }}, key: store-password, optional: true}
{{- range $name, $value := .Values.env }}
- {name: {{ $name | quote }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
{{- end }}
{{- end }}

{{- define "ckv.mounts" -}}
- {name: data, mountPath: /data}
- {name: tmp, mountPath: /tmp}
{{- if .Values.store.caSecret }}
- {name: store-ca, mountPath: /secrets/store, readOnly: true}
{{- end }}
{{- if .Values.tls.secret }}
- {name: tls, mountPath: /secrets/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "ckv.volumes" -}}
- name: models
  persistentVolumeClaim: {claimName: {{ .Values.models.claim | quote }}}
- name: data
  {{- if .Values.store.url }}
  emptyDir: {}
  {{- else }}
  persistentVolumeClaim: {claimName: {{ include "ckv.name" . }}}
  {{- end }}
- name: tmp
  emptyDir: {}
{{- with .Values.store.caSecret }}
- name: store-ca
  secret: {secretName: {{ . | quote }}, items: [{key: ca.crt, path: ca.crt}]}
{{- end }}
{{- end }}
