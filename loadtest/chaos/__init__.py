"""A fleet under load and random faults.

`rounds` drives the run: `traffic` sends requests; `controls`, `pushes`, `adapters`, `outages`,
`network` and `hostile` inject faults; and `watch` samples readiness. All of them record what they
see in one `history`. Once the fleet has stopped, the `check_` modules judge that history. For what
a token must be, they ask the engine's reference.

A breach names the promise that was broken. The numbered invariants are in docs/architecture.md.
"""
