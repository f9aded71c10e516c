"""A fleet under load and random faults.

`rounds` drives the run: `traffic` sends requests, `controls` and `outages` inject faults, and
`watch` samples readiness. All of them record what they see in one `history`. Once the fleet has
stopped, `check_streams` and `check_fleet` judge that history.

A breach names the promise that was broken. The numbered invariants are in docs/architecture.md.
"""
