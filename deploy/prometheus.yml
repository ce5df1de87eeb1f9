global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: collectivekv
    static_configs:
      - targets: ["server:9464"]
