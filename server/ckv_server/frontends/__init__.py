"""`ckv serve --frontends N`: processes that parse calls and build replies, and feed one engine in batches."""
