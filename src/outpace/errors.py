"""Errors that a user can act on. Anything else that is raised is a defect of ours."""


class OutpaceError(Exception):
    """Bad usage or input. It states the cause and the next step."""

    exit_code = 2
    result = "failed"

    def __init__(self, cause: str, next_step: str, output: str = "") -> None:
        super().__init__(cause, next_step)
        self.cause = cause
        self.next_step = next_step
        self.output = output


class JobError(OutpaceError):
    """The user's own command did not run."""

    exit_code = 1


class UnobservableError(OutpaceError):
    """The command runs, but gives no evidence to judge by."""

    exit_code = 3
    result = "unproven"
