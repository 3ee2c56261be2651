# A nightly job on S3. Give each night its own id, so that a retry resumes:
#   mccr run jobs/nightly.yaml --run-id "$(date -u +%F)"
# Credentials come from the usual AWS sources, never from this file.
input: s3://ratings/current/
output: s3://recommendations/top-n
workers: 2
train:
  warm_start: true # from the published model, where it fits
lists:
  deny_items: s3://ratings/withdrawn-items.csv
checks: # a night that fails one exits 3, and latest.json stays as it was
  max_accuracy_drop: 0.1
  max_input_shrink: 0.05
retention:
  keep_runs: 14
monitoring:
  pipeline: top-n
  # pushgateway: http://localhost:9091
