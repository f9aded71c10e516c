"""What a request's choices come to together, for its log line and its trace."""

from gateway.dispatch.request import LiveRequest


def cached_tokens(request: LiveRequest) -> int:
    """A prompt counts once, since its later choices would count the first one's work as cached."""
    if not request.choices:
        return 0
    valid = request.valid
    first_choices = request.choices[:: valid.n]
    # After a move, a choice's own output may be in the cache too.
    return sum(min(each.cached_tokens, len(valid.prompts[each.prompt])) for each in first_choices)


def versions(request: LiveRequest) -> list[str]:
    """Of the weights that computed it, in the order of its choices and their tokens."""
    labels = (label for choice in request.choices for label in (*choice.versions, choice.label))
    return list(dict.fromkeys(filter(None, labels)))
