"""A simulated worker on a bad link. Run as a module in place of the worker's.

If a prompt begins with GARBLED, it sends a word in place of each token. It also misreads every
"source" command.
"""

from engine_worker import main
from engine_worker.membership import routes
from engine_worker.membership.links import Links

GARBLED = 99

if __name__ == "__main__":
    send_step = Links.send_step

    def garble(links, weights, outputs):
        garbled = [
            (sequence, "token" if sequence.tokens[0] == GARBLED else token, extra)
            for sequence, token, extra in outputs
        ]
        send_step(links, weights, garbled)

    Links.send_step = garble
    decode_call = routes.decode_call
    routes.decode_call = lambda body: decode_call(
        body.replace(b'["source",[[', b'["source",[["x",')
    )
    main.main()
