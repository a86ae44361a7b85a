"""A location is a line of the job's code, written as `file:line function`."""

from pydantic import AliasChoices, BaseModel, Field


class Located(BaseModel, serialize_by_alias=True):
    """A record that is stored or printed with a location. Format 1 calls that key `place`."""

    location: str = Field(
        default="", validation_alias=AliasChoices("location", "place"), serialization_alias="place"
    )
