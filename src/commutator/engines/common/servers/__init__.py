"""What the adapters for engines in other processes share."""
