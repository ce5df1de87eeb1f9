"""`ckv serve --workers N`. Only `child` imports torch, so the supervisor stays small."""
