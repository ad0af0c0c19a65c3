apiVersion: v1
kind: ConfigMap
metadata: {name: commutator}
data:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  ETCD_ENDPOINTS: etcd:2379
  COMMUTATOR_LOG_FORMAT: json
---
# etcd and the engines' transfer ports check no secret. From outside, only the API and the status ports can be reached.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: commutator}
spec:
  podSelector:
    matchLabels: {app: commutator}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: commutator}
    - ports:
        - port: 8000
        - port: 9200
