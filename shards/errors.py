"""The errors that a user can fix. The command line prints them as one message, with no traceback."""


class NinefoldError(Exception):
    """A fault in the input, the settings or the machine. The message gives the cause and the fix."""


class ShardError(NinefoldError):
    """A data set cannot be built, indexed or read."""


class BadImage(NinefoldError):
    """One sample's bytes are not a whole image. The message is the reason, without the sample's name."""
