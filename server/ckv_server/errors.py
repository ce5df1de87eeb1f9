"""Why a request was refused, beside `InputError` and `StoreError`. Each message goes to the caller."""


class Overloaded(Exception):
    """Too much work is waiting."""


class NotFound(Exception):
    pass


class WrongState(Exception):
    """The same request could succeed once something else has been done."""


class Busy(Exception):
    """Another call of the same kind is running."""


class Stopping(Exception):
    pass


class Unauthenticated(Exception):
    pass


class Forbidden(Exception):
    pass
