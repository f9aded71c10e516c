"""A simulated worker with planted bugs. Run as a module in place of the worker's.

A request's first prompt token, or its regex, chooses the bug.
"""

from engine_worker import main
from engine_worker.backends import grammar
from engine_worker.membership.links import Links
from engine_worker.membership.member import Member

RAISES_ON_ADMISSION = 90
HAS_RANKS_BELOW_ZERO = 91
HAS_FLAWED_PROMPT_SCORES = 92
PANICS_WHEN_COMPILED = "a+compiled"
PANICS_IN_A_STEP = "a+stepped"


class Panic(BaseException):
    """Like the one that a Rust library raises."""


class _PanickingMatcher:
    def consume_tokens(self, tokens):
        raise Panic("index out of bounds")


def _plant_bugs():
    admit = Member.admit
    compile_grammar = grammar.GrammarCompiler._compile
    send_step = Links.send_step

    def admit_or_raise(member, sequences, **options):
        if sequences[0].tokens[0] == RAISES_ON_ADMISSION:
            raise KeyError("a bug")
        admit(member, sequences, **options)

    def compile_or_panic(compiler, sequences, source):
        if source[1] == PANICS_WHEN_COMPILED:
            raise Panic("index out of bounds")
        compiled = compile_grammar(compiler, sequences, source)
        if source[1] == PANICS_IN_A_STEP:
            return compiled._replace(start=_PanickingMatcher())
        return compiled

    def send_flawed_step(links, weights, outputs):
        for sequence, _, extra in outputs:
            if sequence.tokens[0] == HAS_RANKS_BELOW_ZERO:
                extra["score"] = (0.0, -1, [])
            if sequence.tokens[0] == HAS_FLAWED_PROMPT_SCORES and "prompt_scores" in (extra or {}):
                extra["prompt_scores"][-1] = "no score"
        send_step(links, weights, outputs)

    Member.admit = admit_or_raise
    grammar.GrammarCompiler._compile = compile_or_panic
    Links.send_step = send_flawed_step


if __name__ == "__main__":
    _plant_bugs()
    main.main()
