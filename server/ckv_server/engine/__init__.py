"""Keeps users' codes on the device and turns events into rankings. It knows nothing of gRPC or the store."""
