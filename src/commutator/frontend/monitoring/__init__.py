"""What operators see of a frontend: its metrics, its live page and its planner."""
