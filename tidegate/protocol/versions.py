"""Agreeing on what both ends of a link speak.

The gateway lists its versions in a header of the request that opens the link, and the worker
names the newest common one in the same header of its response. An end then sends nothing that
this version lacks, not even a null field. The first release sends no header, and speaks version 1.
"""

from collections.abc import Mapping

HEADER = "tidegate-link-version"
RELEASED = 1  # 0.1.0's
WITH_MASKS = 2  # adds `Sampling.masks` and `Extra.mask`
WITH_LARK = 3  # adds `Sampling.fallback`, and the kind "grammar" to `Sampling.grammar`
WITH_CALLERS = 4  # adds callers, room and giving back, and `Extra.prefill_seconds`
WITH_UPLOAD = 5  # adds the upload of calls, and their acknowledgements
SPOKEN = (RELEASED, WITH_MASKS, WITH_LARK, WITH_CALLERS, WITH_UPLOAD)


class NoCommonVersion(Exception):
    pass


def as_header(*versions: int) -> dict[str, str]:
    return {HEADER: ", ".join(str(version) for version in versions)}


def agree(peer_headers: Mapping[str, str]) -> int:
    """The newest version that both this process and its peer speak."""
    listed = peer_headers.get(HEADER, "1")
    theirs = {version.strip() for version in listed.split(",")}
    common = [version for version in SPOKEN if str(version) in theirs]
    if not common:
        ours = as_header(*SPOKEN)[HEADER]
        raise NoCommonVersion(f"one end speaks link version {listed[:40]!r}, the other {ours!r}")
    return max(common)
