"""`ckv serve --workers N` and `--frontends N`. Only `child` imports torch, so the supervisor stays small."""
