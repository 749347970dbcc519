"""Exceptions for faults that a user can fix. Every part may import this module, which imports nothing."""


class LipgateError(Exception):
    """A fault that the user can fix. The message names the cause, and the command line prints it as one line."""


class InputError(LipgateError, ValueError):
    """An invalid argument, setting or file content."""


class ResourceError(LipgateError, OSError):
    """A file, device, program or network service that is missing or has failed."""
