"""The one error type for mistakes that a user can mend."""


class UserError(Exception):
    """Bad input or options. The message names the cause and the remedy."""
