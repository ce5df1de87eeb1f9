"""The error for anything a user can fix. Its message is shown as it is, on one line."""


class InputError(ValueError):
    """A file, bundle, setting or request that cannot be used."""
