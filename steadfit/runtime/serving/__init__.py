"""The HTTP server of `serve`. Requests contain images, and never a URL or path to fetch."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
