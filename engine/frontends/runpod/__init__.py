"""`spout runpod`: a serverless worker."""
