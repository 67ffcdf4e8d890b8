"""Models (preprocessing, backbone, head and task): building, serialization and inference."""
