"""`ckv serve --frontends N`: processes that parse calls and build replies, and feed one engine in batches.

There is one queue, so order, durability and deletion are as in one process. A front end that ends loses no
codes. An engine that ends is replaced with an empty cache, and meanwhile requests fail with UNAVAILABLE.
"""
