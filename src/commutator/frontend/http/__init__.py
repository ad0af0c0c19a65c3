"""The HTTP server, its routes and its streamed responses."""
