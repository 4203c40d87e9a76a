"""What a person reads: the status page, and the OpenAPI document behind /docs."""
