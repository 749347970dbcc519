"""The phones that label training speech, and how phonetics expects each to shape the mouth."""

import numpy as np

from lipgate_models.array_types import FloatArray
from lipgate_models.rig import Channel, make_pose

# The pose at a phone's start, and at its end where that differs. Film corrects jaw, gap and width.
_OO = make_pose(jaw=0.2, gap=0.22, width=-0.7, round=0.9)
_EE = make_pose(jaw=0.3, gap=0.5, width=0.4, teeth=0.3)
_AH = make_pose(jaw=0.75, gap=0.8, width=0.1)
_AW = make_pose(jaw=0.5, gap=0.45, width=-0.5, round=0.7)
_GROUPS = {
    "SIL": [make_pose(jaw=0.1, gap=0.25)],
    "P B M": [make_pose(jaw=0.1, press=1)],
    "F V": [make_pose(jaw=0.15, gap=0.15, bite=1)],
    "TH DH": [make_pose(jaw=0.3, gap=0.35, tongue_out=0.9)],
    "T D": [make_pose(jaw=0.25, gap=0.4, width=0.1, teeth=0.35, tongue_up=0.55)],
    "N L": [make_pose(jaw=0.3, gap=0.45, width=0.1, tongue_up=0.95)],
    "K G NG X": [make_pose(jaw=0.35, gap=0.5, width=0.1, tongue_back=0.9)],
    "CH JH SH ZH": [make_pose(jaw=0.15, gap=0.45, width=-0.3, round=0.55, teeth=0.9)],
    "S Z": [make_pose(jaw=0.1, gap=0.35, width=0.2, teeth=0.9)],
    "R ER": [make_pose(jaw=0.25, gap=0.32, width=-0.3, round=0.45)],
    "W": [make_pose(jaw=0.15, gap=0.16, width=-0.8, round=1)],
    "HH": [make_pose(jaw=0.45, gap=0.55)],
    "Y IY": [_EE],
    "IH": [make_pose(jaw=0.35, gap=0.52, width=0.25, teeth=0.15)],
    "EH": [make_pose(jaw=0.55, gap=0.68, width=0.3)],
    "AE": [make_pose(jaw=0.7, gap=0.8, width=0.3)],
    "AH": [make_pose(jaw=0.45, gap=0.55)],
    "AA": [make_pose(jaw=0.75, gap=0.75, width=-0.1)],
    "AO": [_AW],
    "UH": [make_pose(jaw=0.3, gap=0.32, width=-0.45, round=0.65)],
    "UW UE": [_OO],
    "EY": [make_pose(jaw=0.55, gap=0.7, width=0.35), _EE],
    "AY": [_AH, (_AH + 2 * _EE) / 3],
    "AW": [_AH, (_AH + 2 * _OO) / 3],
    "OW": [_AW, _OO],
    "OY": [_AW, _EE],
}
PHONES = [phone for group in _GROUPS for phone in group.split()]  # ARPAbet, with X (loch) and UE (über)
PHONE_INDICES = {phone: index for index, phone in enumerate(PHONES)}
POSES: FloatArray = np.array(
    [(poses[0], poses[-1]) for group, poses in _GROUPS.items() for _ in group.split()],
)[..., : Channel.BROW]


def get_indices(phones: str) -> list[int]:
    return [PHONE_INDICES[phone] for phone in phones.split()]


SILENCE = PHONE_INDICES["SIL"]
BILABIALS = get_indices("P B M")
NON_BILABIAL_STOPS = get_indices("T D N K G")  # stops made with the lips apart
STOPS = get_indices("P B T D K G CH JH")
VOWELS = get_indices("IY IH EH AE AH AA AO UH UW UE EY AY AW OW OY ER")

# fmt: off
_IPA = {
    "CH": "tʃ tɕ tʂ ts. ʈʂ c", "JH": "dʒ dʑ dʐ ɟ", "AY": "aɪ ai", "AW": "aʊ au ɑu", "EY": "eɪ ei e", "OY": "ɔɪ oi ɔø",
    "OW": "oʊ əʊ ou o", "P": "p", "B": "b β", "M": "m", "F": "f ɸ", "V": "v ʋ", "TH": "θ", "DH": "ð", "T": "t ʈ",
    "D": "d ɖ ɾ", "N": "n ɲ ɳ", "L": "l ɫ ʎ ɭ ɬ", "K": "k q", "G": "g ɡ", "NG": "ŋ", "X": "x χ ɣ ʁ ç",
    "SH": "ʃ ʂ ɕ s.", "ZH": "ʒ ʐ ʑ", "S": "s ts", "Z": "z dz", "R": "r ɹ ɻ", "ER": "ɚ ɜ", "W": "w ɥ",
    "HH": "h ɦ ħ ʕ ʔ", "Y": "j ʝ", "IY": "i", "IH": "ɪ ɨ ᵻ ɯ i. i̪", "EH": "ɛ", "AE": "æ", "AH": "ə ʌ ɐ ɤ",
    "AA": "a ɑ", "AO": "ɔ ɒ", "UH": "ʊ ɵ", "UW": "u ʉ", "UE": "y ʏ ø œ",
}
# fmt: on
_FROM_IPA = {symbol: phone for phone, symbols in _IPA.items() for symbol in symbols.split()}


def convert_ipa_symbol(symbol: str) -> str | None:
    """The phone nearest to an IPA symbol, going by its longest known start."""
    return next((_FROM_IPA[symbol[:size]] for size in (3, 2, 1) if symbol[:size] in _FROM_IPA), None)
