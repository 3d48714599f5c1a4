"""`finback serve` with no weights, whose every answer stops midway until stdin has a line.

`fail` fails the step there, and any other line lets it go on.
"""

import sys

from finback.cli import main, serve
from support.scripted import Pause, scripted_model
from support.vocabularies import byte_tokens, small_vocabulary


class UntilTold(Pause):
    def hold(self):
        print("held", flush=True)
        if sys.stdin.readline() == "fail\n":
            raise RuntimeError("the device fell off")


def load_model(*_):
    model, stage = scripted_model(small_vocabulary(), ctx=2**22, slots=1)
    stage.script = [*byte_tokens(b"ab"), UntilTold(), *byte_tokens(b"cd")]
    return model


if __name__ == "__main__":
    serve.load_model = load_model
    sys.exit(main.main(["serve", "demo", "--port", "0", *sys.argv[1:]]))
