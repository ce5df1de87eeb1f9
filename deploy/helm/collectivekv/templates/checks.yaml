{{- with .Values }}
{{- if not .image.repository }}
  {{- fail "set image.repository to where you pushed the image" }}
{{- end }}
{{- if not .models.claim }}
  {{- fail "set models.claim to a PersistentVolumeClaim that holds the bundle" }}
{{- end }}
{{- if not (or .secrets.existing .secrets.appToken) }}
  {{- fail "set secrets.existing or secrets.appToken" }}
{{- end }}
{{- if and (not .store.url) (or (gt (int .replicas) 1) .autoscaling.enabled) }}
  {{- fail "several replicas cannot share SQLite: set store.url to a Valkey, or keep one replica without autoscaling" }}
{{- end }}
{{- if and .store.url (not (regexMatch "^valkeys?://" .store.url)) }}
  {{- fail "store.url must begin with valkey:// or valkeys://, or be empty for SQLite" }}
{{- end }}
{{- if and .store.caSecret (not (hasPrefix "valkeys://" .store.url)) }}
  {{- fail "store.caSecret needs a store.url that begins with valkeys://" }}
{{- end }}
{{- if regexMatch "://[^/]*:[^/]*@" .store.url }}
  {{- fail "store.url is not kept secret: give the password as secrets.storePassword, or in secrets.existing" }}
{{- end }}
{{- if and .retraining.enabled (not (or .secrets.existing .secrets.adminToken)) }}
  {{- fail "retraining needs secrets.adminToken, to roll a model out" }}
{{- end }}
{{- if and .envoy.enabled .tls.secret }}
  {{- fail "the chart's Envoy speaks plain text on both sides: unset tls.secret and let a mesh encrypt, or run your own Envoy" }}
{{- end }}
{{- if and .frontends (gt (int .workers) 1) }}
  {{- fail "choose frontends, which feed one engine, or workers, which each have their own" }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
