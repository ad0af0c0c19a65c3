"""A request's way from text to a worker, and its tokens' way back to text."""
