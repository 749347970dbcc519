"""An assistant that answers whoever speaks to a panel. The panel's configuration must name it:

    [conversation]
    voice = "assistant"

    python examples/assistant.py assistant.key

It replies with the time. Put a speech recogniser and your own logic in `generate_reply`.
"""

import sys
import time

from espeak import synthesise_speech

from lipgate import Voice


def generate_reply(samples, sample_rate):
    return time.strftime("It is %H:%M.")


if len(sys.argv) != 2:
    sys.exit(__doc__)
with Voice(sys.argv[1], timeout=30) as voice:
    for utterance in voice.listen():
        voice.show("thinking", utterance.appliance)
        text = generate_reply(utterance.samples, utterance.rate)
        pcm, sample_rate = synthesise_speech(text)
        outcome = voice.say(pcm, sample_rate, to=utterance.appliance, caption=text, expression="happy")
        print(f"{utterance.appliance}: {text} ({outcome})", flush=True)
