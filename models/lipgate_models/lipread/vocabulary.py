"""The vocabulary of the shipped lip readers: the 51 words of the GRID corpus."""

type Grammar = list[list[str]]  # the allowed words in each slot of a sentence

DIGITS = "zero one two three four five six seven eight nine".split()
GRID_GRAMMAR: Grammar = [
    "bin lay place set".split(),
    "blue green red white".split(),
    "at by in with".split(),
    list("abcdefghijklmnopqrstuvxyz"),
    DIGITS,
    "again now please soon".split(),
]
VOCABULARIES: dict[str, Grammar] = {"digits": [DIGITS], "grid": GRID_GRAMMAR}
WORDS = [word for slot in GRID_GRAMMAR for word in slot]

STATES_PER_WORD = 3  # the networks have a class for the start, the middle and the end of each word
SILENCE_CLASS = len(WORDS) * STATES_PER_WORD
