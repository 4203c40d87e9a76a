global:
  scrape_interval: 10s

scrape_configs:
  - job_name: kernelserve
    authorization:
      credentials_file: /run/secrets/api_key
    # Each replica is scraped at its own address: through the proxy, one would answer at random.
    dns_sd_configs:
      - names: [stateless, variables]
        type: A
        port: 8000
        refresh_interval: 10s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: role

  - job_name: proxy
    static_configs:
      - targets: ["proxy:8404"]
    # Leave out the slots that no replica fills.
    params:
      no-maint: [""]
