"""The one record of who is in the cluster: workers, their pools, their health and their KV caches."""
