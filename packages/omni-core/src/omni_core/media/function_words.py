"""Lists the words that belong with the word after them, so that no subtitle line ends in one."""

from functools import cache

TITLES = frozenset(("Mr.", "Mrs.", "Ms.", "Dr.", "Prof.", "St.", "Sr.", "Sra.", "Mme", "Herr"))

# Articles, possessives, prepositions and conjunctions.
_LEADING_WORDS = {
    "english": "a an the my your his its our their every of to in on at by for from with into "
    "onto about between among during without within against through toward towards under upon "
    "than as and or but nor because although unless whether if while when where which who whose "
    "that i we they he she",
    "german": "der die das den dem des ein eine einen einem einer eines mein meine im am zum zur "
    "vom beim von zu mit für bei aus nach auf über unter durch gegen ohne und oder aber dass weil "
    "wenn ob",
    "dutch": "de het een mijn van voor met op aan naar bij uit om door en of maar dat omdat als",
    "french": "le la les un une des du de à au aux en dans sur sous par pour avec sans chez mon "
    "ma mes son sa ses ce cette ces et ou mais que qui si je ne",
    "spanish": "el la los las un una unos unas de del al en con por para sin sobre entre mi su "
    "sus y o pero que porque si",
    "italian": "il lo la gli le un uno una di del della dei delle da dal al alla nel nella con su "
    "per tra fra e o ma che perché se",
    "portuguese": "o os um uma de do da dos das em no na nos nas ao à com por para sem e ou mas "
    "que porque se",
    "russian": "в во на с со к ко у о об от до из за по для без при про над под и а но или что "  # noqa: RUF001
    "чтобы если не",
}


@cache
def leading_words(language: str | None) -> frozenset[str]:
    """Returns them in lower case, for speech in a language that is given by its English name.

    English is always among them, since the text may be a translation.
    """
    words = f"{_LEADING_WORDS['english']} {_LEADING_WORDS.get(language or '', '')}"
    return frozenset(words.split())
