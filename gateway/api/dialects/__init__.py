"""The inference routes, one file each. To add one, write a `Dialect` and list it here."""

from gateway.api.dialects import chat, completions, generate

DIALECTS = (chat.DIALECT, completions.DIALECT, generate.DIALECT)
