"""How workers are started, and what they are allowed."""

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveInt

MIB = 1 << 20


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    grace_s: NonNegativeFloat = 1.0
    """How long an interrupted cell has to stop before it is killed."""
    max_output_bytes: PositiveInt = 8 * MIB
    """What one cell may print and emit."""
    max_value_bytes: PositiveInt = 32 * MIB
    """A cell's value, its answer, or the arguments of one call or batch."""

    @property
    def max_frame_bytes(self) -> int:
        # JSON's escapes make text outside ASCII up to three times as long as its UTF-8.
        return 3 * self.max_value_bytes + MIB
