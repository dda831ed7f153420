global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts compare the workers within a job, so give another deployment others, like f3-staging-workers.
  - job_name: f3-workers
    dns_sd_configs:
      - names: [worker] # Compose gives this name one address for each replica.
        type: A
        port: 9464
        refresh_interval: 15s

  - job_name: f3-release
    static_configs:
      - targets: ["release:9464"]

  # Servers with a token need it here too: `authorization: {credentials_file: FILE}`.
  - job_name: f3-servers
    static_configs:
      - targets: ["server:8080"]
