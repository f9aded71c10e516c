"""The inference routes, one file each. To add one, write a `Dialect` and list it here.

choices_reply.py has the frame that today's three replies share.
"""

from gateway.api.dialects import chat, completions, generate

DIALECTS = (chat.DIALECT, completions.DIALECT, generate.DIALECT)
