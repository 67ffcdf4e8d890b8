"""`steadfit review`: annotate images and fix labels, with a probe that is refitted on each edit."""
