# For a cluster on plain machines. Put in your own host names.
global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files:
  - alerts.yml

scrape_configs:
  # The job while it runs, from the driver on the head. Between runs this target is down, as it should be.
  - job_name: mccr-live
    static_configs:
      - targets: ["ray-head:9464"]

  # The final figures of each pipeline's last run, and its last success.
  - job_name: mccr-pushgateway
    honor_labels: true
    static_configs:
      - targets: ["pushgateway:9091"]

  # Ray's own metrics, from every node.
  - job_name: ray
    authorization:
      credentials_file: ray-token
    static_configs:
      - targets: ["ray-head:8080", "ray-worker-1:8080"]
