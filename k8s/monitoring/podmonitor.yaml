# It names no Secret: the Operator drops a whole monitor whose Secret is missing, and `standalone` has no Ray token.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: mccr
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: mccr
  podMetricsEndpoints:
    # The job's metrics, from the driver on the head.
    - port: mccr-metrics
      interval: 15s
