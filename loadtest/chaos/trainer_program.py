"""A trainer that pushes checkpoints from its memory. Its argument is the fleet's URL.

It writes one line once it has loaded torch. Then it reads one JSON order on each line, and answers
it on one line.
"""

import json
import os
import sys
from pathlib import Path

from safetensors.torch import load_file

from tidegate import FleetError, TrainerClient


def main() -> None:
    # Libraries print to descriptor 1, which would corrupt the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    with TrainerClient(sys.argv[1]) as fleet:
        print("{}", file=answers)
        for line in sys.stdin:
            order = json.loads(line)
            tensors = load_file(Path(order["checkpoint"]) / "model.safetensors")
            answer: dict[str, object]
            try:
                answer = {"label": fleet.push(tensors, order["label"])}
            except FleetError as error:
                answer = {"error": str(error), "status": error.status, "code": error.code}
            print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
