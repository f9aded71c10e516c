"""A fleet under load and random faults. The run only records a history; the checks judge it afterwards."""
