# Scrapes every frontend and worker pod. Mount the secret `commutator` in Prometheus at /etc/commutator.
scrape_configs:
  - job_name: commutator
    scrape_interval: 10s
    kubernetes_sd_configs:
      # Only here, since every pod that it finds is sent the key.
      - {role: pod, namespaces: {own_namespace: true}}
    # A frontend's /metrics is behind the API key.
    authorization: {credentials_file: /etc/commutator/api-key}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app, __meta_kubernetes_pod_container_port_name]
        regex: commutator;(http|status)
        action: keep
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
