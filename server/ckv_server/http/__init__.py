"""The HTTP transport: every unary RPC, by the Connect protocol."""
