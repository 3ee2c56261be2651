apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mccr-serve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mccr-serve
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: mccr-serve-token, key: token}
