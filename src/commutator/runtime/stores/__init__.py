"""Where discovery keeps its records: memory, a folder, etcd or NATS."""
