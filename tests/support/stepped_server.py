"""`finback serve` with no weights, whose every answer stops midway until stdin has a line.

`fail` fails the step there, and any other line lets it go on. With `--stepped-load` first, it
prints its URL, and the load stops in the same way. With `--few-files`, it may open only 128.
"""

import resource
import sys

from finback.cli import main, serve
from finback.core.errors import OptionError
from finback.server import run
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


def load_when_told(_, progress):
    progress("Loading weights", 1, 4)
    print("loading", flush=True)
    if sys.stdin.readline() == "fail\n":
        raise OptionError("The weights are damaged.")
    return load_model()


def listen_and_tell(host, port, listen=run.listen):
    listener = listen(host, port)
    print(run.url_of(listener), flush=True)
    return listener


if __name__ == "__main__":
    flags = sys.argv[1:]
    serve.load_model = load_model
    if flags[:1] == ["--stepped-load"]:
        serve.load_model, run.listen = load_when_told, listen_and_tell
        del flags[0]
    elif flags[:1] == ["--few-files"]:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        del flags[0]
    sys.exit(main.main(["serve", "demo", "--port", "0", *flags]))
