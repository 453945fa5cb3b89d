global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# Compose answers a service's name with the addresses of all its containers, so scaled ones are found.
scrape_configs:
  - job_name: prefixq-api
    dns_sd_configs:
      - { names: [api], type: A, port: 8000 }
  - job_name: prefixq-dispatcher
    dns_sd_configs:
      - { names: [dispatcher], type: A, port: 9100 }
  - job_name: prefixq-worker
    dns_sd_configs:
      - { names: [worker, worker-gpu], type: A, port: 9100 }
