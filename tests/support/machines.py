"""The settings that Hypothesis runs the state machines with."""

from hypothesis import Phase, settings


def machine_settings(examples, steps):
    """Every run tries the same examples. A failure is not shrunk, which would take minutes."""
    return settings(
        max_examples=examples,
        stateful_step_count=steps,
        phases=[Phase.generate],
        derandomize=True,
        deadline=None,
        database=None,
    )
