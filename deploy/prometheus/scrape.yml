# A Prometheus config for gpulease. Give each cluster, or each host that runs `serve`, a job of its own whose name
# begins with "gpulease": the alerts and the dashboard go by that.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gpulease
    scrape_interval: 15s
    # For http = "0.0.0.0:7461". On a loopback address there is no TLS: leave out scheme and tls_config.
    scheme: https
    tls_config:
      # sudo gpulease ca
      ca_file: gpulease-ca.pem
    authorization:
      # sudo gpulease token create --role viewer --name prometheus
      credentials_file: gpulease.token
    static_configs:
      # Every coordinator. Only the leader answers, so a standby shows as down.
      - targets: ["head1:7461", "head2:7461"]
