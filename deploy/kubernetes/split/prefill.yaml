apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill}
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app: commutator, component: prefill}
  template:
    metadata:
      labels: {app: commutator, component: prefill}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      automountServiceAccountToken: false
      # Otherwise the service named etcd would set variables that etcd itself reads.
      enableServiceLinks: false
      # The drain, and time to hand the last streams over.
      terminationGracePeriodSeconds: 130
      containers:
        - name: worker
          image: commutator-vllm-worker:0.1.0
          args:
            - run
            - in=dyn://prod.prefill.generate
            - out=vllm
            - $(MODEL)
            - --disaggregation-mode=prefill
            - --worker-host=0.0.0.0
            - --advertise-host=$(POD_IP)
            - --worker-port=9100
            - --status-port=9200
            - --drain-timeout=120
          envFrom:
            - configMapRef: {name: commutator}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: COMMUTATOR_SECRET
              valueFrom:
                secretKeyRef: {name: commutator, key: cluster-secret}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: commutator, key: hf-token, optional: true}
          ports:
            - {name: requests, containerPort: 9100}
            - {name: status, containerPort: 9200}
          # Half an hour to download and load the model.
          startupProbe:
            httpGet: {path: /health, port: status}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: status}
          # A crashed engine is restarted within the pod, and this port is closed for a moment meanwhile.
          livenessProbe:
            httpGet: {path: /live, port: status}
            failureThreshold: 12
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /home/commutator/.cache}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: models
          emptyDir: {}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: prefill}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: prefill}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # The value is the count itself. The metrics adapter must take the maximum over the frontends.
    - type: External
      external:
        metric:
          name: commutator_planner_desired_workers
          selector:
            matchLabels: {role: prefill}
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    # The planner has waited already.
    scaleDown: {stabilizationWindowSeconds: 30}
