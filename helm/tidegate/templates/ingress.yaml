{{- if .Values.ingress.enabled }}
{{- $values := .Values.ingress }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "tidegate.metadata" (dict "root" . "component" "gateway" "annotations" $values.annotations) | nindent 2 }}
spec:
  {{- with $values.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $values.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ quote $values.host }}]
  {{- end }}
  rules:
    - http:
        paths:
          {{- range $values.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "tidegate.name" $ }}
                port: {name: http}
          {{- end }}
      {{- with $values.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
