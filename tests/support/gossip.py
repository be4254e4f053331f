"""A stand-in for a model whose libraries quote its prompt in every way that Python offers."""

import logging
import sys
import threading
import traceback
import warnings

from omni_core.api import InputError
from support.film import StandInFilm

# As diffusers and transformers do, the library has a handler of its own.
library = logging.getLogger("a_library")
library.addHandler(logging.StreamHandler())
library.propagate = False


class Gossip(StandInFilm):
    def __init__(self, setup):
        super().__init__(setup)
        library.warning("Loading %s", setup.model)

    def run(self, request, emit):
        prompt = request.prompt
        if prompt.startswith("refuse"):
            raise InputError(f"There is no film of {prompt!r}.")
        if prompt.startswith("raise"):
            try:
                {}[prompt]
            except KeyError as error:
                error.add_note(prompt)
                raise ValueError(f"Cannot make a film of {prompt!r}") from error
        chatter(prompt)
        super().run(request, emit)


def chatter(prompt):
    library.warning(f"The following part of your input was truncated: {[prompt.lower()[-8:-2]]}")
    library.warning("Two values: %s and %s", prompt)  # logging reports this mistake, with values.
    logging.getLogger("no_handler").error("%s", prompt)
    logging.getLogger("omni_core").warning(prompt)
    with warnings.catch_warnings(action="always"):
        warnings.warn(f"These tokens are odd: {list(prompt.encode())}", stacklevel=1)
    print(f"The enhanced prompt is {prompt.upper()}", flush=True)
    print(prompt, file=sys.stderr)
    try:
        {}[prompt]
    except KeyError:
        library.exception("It is not cached.")
        traceback.print_exc()
    (thread := threading.Thread(target=int, args=[prompt])).start()
    thread.join()
