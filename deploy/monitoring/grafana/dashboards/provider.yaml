apiVersion: 1
providers:
  - name: kernelserve
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
