# MODEL=… COMMUTATOR_SECRET=… COMMUTATOR_API_KEY=… docker compose -f deploy/compose.yaml up --build
name: commutator

x-cluster: &cluster
  ETCD_ENDPOINTS: etcd:2379
  COMMUTATOR_SECRET: ${COMMUTATOR_SECRET:?make one with openssl rand -hex 32}

services:
  etcd:
    build: {context: .., dockerfile: deploy/Dockerfile, target: etcd}
    restart: unless-stopped

  frontend:
    build: {context: .., dockerfile: deploy/Dockerfile, target: frontend}
    command: [run, in=http, out=dyn, --http-host, 0.0.0.0, --http-port, "8000"]
    environment:
      <<: *cluster
      COMMUTATOR_API_KEY: ${COMMUTATOR_API_KEY:?choose the key that clients will send}
    ports: ["127.0.0.1:8000:8000"]
    depends_on: [etcd]
    restart: unless-stopped
    stop_grace_period: 30s

  worker:
    build: {context: .., dockerfile: deploy/Dockerfile, target: vllm-worker}
    command:
      - run
      - in=dyn://prod.chat.generate
      - out=vllm
      - ${MODEL:?name a model}
      - --worker-host
      - 0.0.0.0
      - --status-port
      - "9200"
    environment:
      <<: *cluster
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["models:/home/commutator/.cache"]
    shm_size: 8gb
    gpus: all
    depends_on: [etcd]
    restart: unless-stopped
    stop_grace_period: 30s

volumes:
  models:
