apiVersion: 1
providers:
  - name: prefixq
    type: file
    options:
      path: /etc/grafana/dashboards
