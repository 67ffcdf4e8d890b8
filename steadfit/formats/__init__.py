"""The formats of stored files, with their versions and migrations. No module imports torch."""
