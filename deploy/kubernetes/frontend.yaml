apiVersion: apps/v1
kind: Deployment
metadata: {name: frontend}
spec:
  replicas: 2
  selector:
    matchLabels: {app: commutator, component: frontend}
  template:
    metadata:
      labels: {app: commutator, component: frontend}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      # Otherwise the service named etcd would set variables that etcd itself reads.
      enableServiceLinks: false
      # The pause before SIGTERM, the drain, and a margin.
      terminationGracePeriodSeconds: 135
      containers:
        - name: frontend
          image: commutator-frontend:0.1.0
          args:
            - run
            - in=http
            - out=dyn
            - --model-name=$(MODEL)
            - --http-host=0.0.0.0
            - --http-port=8000
            - --drain-timeout=120
          envFrom:
            - configMapRef: {name: commutator}
          env:
            - name: COMMUTATOR_SECRET
              valueFrom:
                secretKeyRef: {name: commutator, key: cluster-secret}
            - name: COMMUTATOR_API_KEY
              valueFrom:
                secretKeyRef: {name: commutator, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # Not /health, which fails without workers. A request must arrive then too, to be counted as demand.
          readinessProbe:
            httpGet: {path: /live, port: http}
          livenessProbe:
            httpGet: {path: /live, port: http}
          lifecycle:
            # For the service to stop sending new connections.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata: {name: frontend}
spec:
  selector: {app: commutator, component: frontend}
  ports:
    - {port: 8000, targetPort: http}
