"""A stand-in for a model that sees, which only says what it was given."""

from omni_core.api import Picture, Stage, Text

ENTRY_POINT = "describer = support.describer:Describer\n"


class Describer(Stage):
    """Lists each part of its `messages`. If one says "fail", it then fails."""

    takes, options, makes = (Text, Picture), ("messages",), Text

    def __init__(self, setup):
        pass

    def check(self, request):
        pass

    def close(self):
        pass

    def run(self, request, emit):
        for message in request.options["messages"]:
            for part in message["content"]:
                what = part.get("text") or part["image_url"]["url"].size
                emit(Text(sample=0, text=f"{message['role']}: {what}\n"))
                if what == "fail":
                    raise KeyError("It was told to.")
