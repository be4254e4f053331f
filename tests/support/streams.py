"""Text as it arrives from a model: in pieces that end anywhere."""


def cut(text, generator):
    places = sorted(generator.choices(range(len(text) + 1), k=generator.randrange(len(text) + 1)))
    return [text[a:b] for a, b in zip([0, *places], [*places, len(text)], strict=True)]
