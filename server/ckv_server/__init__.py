"""The inference engine, batching, gRPC and metrics. Internal."""
