"""What a timed run showed of the changes that it was given. The journal stores this."""

from pydantic import BaseModel

Scalar = bool | int | float | str | None


class Received(BaseModel, ser_json_inf_nan="constants"):
    held: dict[str, list[Scalar]] = {}
    """For each setting: its value in the job's parsers, frameworks or environment."""
    absent: list[str] = []
    """The changed settings whose value was not in the job's arguments, environment or config."""
    other_arguments: list[str] = []
    """The job's flags that belong to no setting, and their values if a setting may have them."""
    not_run: list[str] = []
    """The patches none of whose changed lines ran. Only a trial records this."""
    compiled: tuple[int, int] = (0, 0)
    """How many graphs torch.compile made, and how many operators they hold."""
