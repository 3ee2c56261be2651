# The overlays set `workers`, `device` and `train.threads`, next to the pods that must match them.
input: s3://ratings/current/
output: s3://recommendations/top-n
top_n: 50
train:
  warm_start: true
retention:
  keep_runs: 14
monitoring:
  pipeline: top-n
  host: 0.0.0.0
  port: 9464
  pushgateway: http://prometheus-pushgateway.monitoring.svc:9091
