"""S3, and the servers that speak like it."""
