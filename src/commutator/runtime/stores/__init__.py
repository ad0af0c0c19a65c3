"""Keeps discovery's records in memory, in a folder, in etcd or in NATS."""
