"""Which server a model's name leads to, and with which key."""

import difflib
import os
from typing import ClassVar, Literal

import attrs
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from cellbus.bus import Message
from cellbus.kernel import CallFailed

_HOMES = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}


class Provider(Message):
    protocol: Literal["openai", "anthropic"] = "openai"
    base_url: str = Field(pattern=r"^https?://")
    api_key_env: str | None = None
    """The variable that holds its key. The key itself is never a setting, for those are recorded."""


class ModelSettings(Message):
    hidden_keys: ClassVar = ("default", "providers")

    default: str | None = None
    providers: dict[str, Provider] = Field(default_factory=dict)
    retries: NonNegativeInt = 4
    first_wait_s: NonNegativeFloat = 0.5
    max_wait_s: PositiveFloat = 120
    silence_s: PositiveFloat = 600
    max_reply_bytes: PositiveInt = 64 << 20


@attrs.frozen
class Endpoint:
    model: str
    name: str
    protocol: str
    base_url: str
    key: str = attrs.field(repr=False)

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if self.key else text


def resolve(model: str | None, settings: ModelSettings) -> Endpoint:
    model = settings.default if model in (None, "default") else model
    if not model:
        raise CallFailed(
            "No model is set. Pass --model openai:NAME or --model anthropic:NAME, "
            "or set CELLBUS_MODEL."
        )
    label, _, name = model.partition(":")
    known = [*settings.providers, *_HOMES]
    if label not in known or not name:
        near = "".join(
            f" Did you mean {each}:?" for each in difflib.get_close_matches(label, known, 1)
        )
        raise CallFailed(
            f"A model is PROVIDER:NAME, not {model!r}. Providers: {', '.join(known)}.{near}"
        )
    if provider := settings.providers.get(label):
        protocol, url, variable, needs_key = (
            provider.protocol,
            provider.base_url,
            provider.api_key_env,
            True,
        )
    else:
        elsewhere = os.environ.get(f"{label.upper()}_BASE_URL", "").strip()
        protocol, url = (
            ("anthropic" if label == "anthropic" else "openai"),
            elsewhere or _HOMES[label],
        )
        variable, needs_key = f"{label.upper()}_API_KEY", not elsewhere
    key = os.environ.get(variable or "", "").strip()
    if variable and needs_key and not key:
        raise CallFailed(f"{model} needs a key. Set {variable}.")
    if not (key.isascii() and key.isprintable()):
        raise CallFailed(f"{variable} has characters that no key has. Set it again.")
    return Endpoint(model, name, protocol, url.rstrip("/"), key)
