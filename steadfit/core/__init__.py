"""Infrastructure shared by all stages: params, file I/O, caching, devices and processes."""
