"""An episode's id is its agent's key, so no log or error may show one."""

import re

# A whole one, or what is left of one in a path that was cut short.
_ID = re.compile(r"ep_[0-9a-f]{40}|(?<=/)ep_[0-9a-f]{8,}")


def without_episode_ids(text: str) -> str:
    return _ID.sub("<id>", text) if "ep_" in text else text
