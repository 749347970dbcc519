"""An elevator's controller that announces floors, with or without a network. It needs only the standard library.

Install a phrase for each floor, then give it the floors that the car stops at:

    for n in 1 2 3; do espeak-ng -w floor-$n.wav "Floor $n"; echo "Floor $n" > floor-$n.txt; done
    lipgate phrases floor-* --key lobby.key -o phrases
    python examples/elevator.py /run/lipgate-edge/controller.sock 3 1 2
"""

import json
import socket
import sys


def announce_floor(connection, floor):
    """Request the floor's phrase, and return the event that reports its outcome."""
    print(json.dumps({"say": f"floor-{floor}"}), file=connection, flush=True)
    phrase_id = None
    for message in map(json.loads, connection):
        if message.get("ok") is False:
            return {"event": "refused", "reason": message["error"]}
        if message.get("ok"):
            phrase_id = message["id"]
        elif phrase_id and message.get("id") == phrase_id and message["event"] != "started":
            return message
    raise ConnectionError("the appliance has stopped")


if len(sys.argv) < 3:
    sys.exit(__doc__)
with socket.socket(socket.AF_UNIX) as controller_socket:
    controller_socket.connect(sys.argv[1])
    connection = controller_socket.makefile("rw", encoding="utf-8")
    for floor in sys.argv[2:]:
        outcome = announce_floor(connection, floor)
        print(f"floor {floor}: {outcome['event']} {outcome['reason']}".strip())
