global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # List each server, never a load balancer in front of several. The alerts rely on this job's name.
  - job_name: crispseg
    static_configs:
      - targets: ["127.0.0.1:8000"]
