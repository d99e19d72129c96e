"""Weights under a prefix of an S3 or Google Cloud Storage bucket."""
