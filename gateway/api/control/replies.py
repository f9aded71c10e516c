"""What the replies of control calls share."""


def commit_reply(version: str) -> dict[str, object]:
    """A base model has other end tokens than the fleet, so its caller is told whose apply."""
    return {"weight_version": version, "kept": ["chat_template", "end_tokens", "sampling_defaults"]}
