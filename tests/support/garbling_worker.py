"""A simulated worker that sends a word in place of a token, if the prompt begins with GARBLED.

Run as a module in place of the worker's.
"""

from engine_worker import main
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
    main.main()
