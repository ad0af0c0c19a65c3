apiVersion: apps/v1
kind: Deployment
metadata: {name: etcd}
spec:
  replicas: 1
  selector:
    matchLabels: {app: commutator, component: etcd}
  template:
    metadata:
      labels: {app: commutator, component: etcd}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      # Otherwise the service named etcd would set variables that etcd itself reads.
      enableServiceLinks: false
      containers:
        - name: etcd
          image: commutator-etcd:0.1.0
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: etcd}
spec:
  selector: {app: commutator, component: etcd}
  ports:
    - {port: 2379, targetPort: client}
