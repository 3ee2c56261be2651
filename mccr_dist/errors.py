"""The failures that have an exit code of their own. Each message names the cause and the fix."""


class MccrError(Exception):
    """A failure that is understood well enough to report without a traceback."""

    exit_code = 1
    run: object = None
    """The folder of the run that it ended, if it ended one."""


class InputError(MccrError):
    """Bad input or settings. Running the same job again will not help."""

    exit_code = 2


class HeldBack(MccrError):
    """The run finished, but a quality check kept it from being published."""

    exit_code = 3


class Stopped(MccrError):
    """SIGTERM ended the run. The same run id resumes it."""

    exit_code = 143


class StorageError(MccrError):
    """Storage stayed unreachable, or is full."""


class RunTaken(MccrError):
    """Another driver is working on the same run."""


class DamagedFile(MccrError):
    """A stored file is missing, cut short or fails its checksum."""


class TrainingError(MccrError):
    """Training cannot go on: the loss is not finite, or the replicas differ."""
